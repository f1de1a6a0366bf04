"""PTX text to kernels: parameters, shared variables, labels and a flat list of instructions."""

import re
from dataclasses import dataclass, field

_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\((.*?)\)([^{]*)\{", re.DOTALL)
_VARIABLE = re.compile(r"(?:\.align\s+(\d+)\s+)?\.[bsuf](\d+)\s[^;,]*?([\w$]+)(?:\[(\d*)\])?\s*$")
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):(?!:)|(?:@(!?[%\w]+)\s+)?([\w.:]+)\s*([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|[^,{]+")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: tuple  # strings, or tuples of strings for `{a, b}`
    guard: str | None

    def __str__(self):
        return f"{self.opcode} {', '.join(map(str, self.operands))}"


@dataclass
class Kernel:
    name: str
    parameters: dict = field(default_factory=dict)  # name: bytes
    shared: dict = field(default_factory=dict)  # name: offset
    shared_bytes: int = 0  # static; a launch adds its dynamic shared memory after it
    labels: dict = field(default_factory=dict)  # name: index into `instructions`
    instructions: list = field(default_factory=list)
    max_threads: int = 1024


def parse(text):
    """Return the kernels of a PTX module by name."""
    text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", text, flags=re.MULTILINE)
    dynamic_shared = re.findall(r"\.extern\s+\.shared[^;]*?([\w$]+)\[\]", text)
    module_shared = re.findall(r"^\.shared([^;]*);", text, flags=re.MULTILINE)
    kernels = {}
    for entry in _ENTRY.finditer(text):
        name, parameters, directives = entry.groups()
        kernel = kernels[name] = Kernel(name)
        for declaration in filter(str.strip, parameters.split(",")):
            parameter, size, _ = _variable(declaration)
            kernel.parameters[parameter] = size
        if limit := re.search(r"\.(?:maxntid|reqntid)\s+(\d+)", directives):
            kernel.max_threads = int(limit[1])
        for declaration in module_shared:
            _declare_shared(kernel, declaration)
        _read_body(kernel, _up_to_closing_brace(text, entry.end()))
        kernel.shared.update(dict.fromkeys(dynamic_shared, kernel.shared_bytes))
    return kernels


def _up_to_closing_brace(text, start):
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : brace.start()]
    raise ValueError("the kernel's body has no end")


def _variable(declaration):
    alignment, bits, name, count = _VARIABLE.search(declaration).groups()
    width = int(bits) // 8
    return name, width * int(count or 1), int(alignment or width)


def _declare_shared(kernel, declaration):
    name, size, alignment = _variable(declaration)
    kernel.shared[name] = kernel.shared_bytes + -kernel.shared_bytes % alignment
    kernel.shared_bytes = kernel.shared[name] + size


def _read_body(kernel, body):
    position = 0
    while statement := _STATEMENT.match(body, position):
        position = statement.end()
        label, guard, opcode, rest = statement.groups()
        if label:
            kernel.labels[label] = len(kernel.instructions)
        elif opcode == ".shared":
            _declare_shared(kernel, rest)
        elif opcode not in (".reg", ".pragma"):
            kernel.instructions.append(Instruction(opcode, _operands(rest), guard))
    if unread := body[position:].strip("{} \t\n"):
        raise ValueError(f"cannot parse {kernel.name} at: {unread[:80]}")


def _operands(text):
    found = _OPERAND.findall(re.sub(r"\s", "", text))
    return tuple(tuple(item[1:-1].split(",")) if item.startswith("{") else item for item in found)
