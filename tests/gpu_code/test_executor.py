"""The executor itself, on PTX small enough to check by eye."""

import struct

import pytest
import torch

from . import ptx

PROLOGUE = """
.visible .entry k(.param .u64 data) {
    .shared .align 4 .b8 scratch[256];
    ld.param.u64 %rd1, [data];
    mov.u32 %r1, %tid.x;
    mad.wide.u32 %rd2, %r1, 4, %rd1;
"""
REVERSE_THROUGH_SHARED_MEMORY = """
    mad.lo.s32 %r2, %r1, 4, scratch;
    st.shared.u32 [%r2], %r1;
    bar.sync 0;
    sub.s32 %r3, 252, %r2;
    ld.shared.u32 %r4, [%r3];
    st.global.u32 [%rd2], %r4;
"""


def run(body, data, grid=1):
    kernel = ptx.parse(PROLOGUE + body + "ret; }")["k"]
    memory = ptx.GlobalMemory([(data.data_ptr(), data.nbytes)])
    ptx.launch(kernel, [struct.pack("Q", data.data_ptr())], memory, grid=grid, threads=64)
    return data


def test_threads_leave_a_loop_at_different_times_and_meet_at_a_shuffle():
    body = """
        mov.u32 %r2, 0;
    LOOP:
        add.s32 %r2, %r2, 3;
        setp.lt.s32 %p1, %r2, %r1;
        @%p1 bra LOOP;
        shfl.sync.bfly.b32 %r3, %r2, 5, 31, -1;
        st.global.u32 [%rd2], %r3;
    """
    expected = [max(3, -(-(thread ^ 5) // 3) * 3) for thread in range(64)]
    assert run(body, torch.zeros(64, dtype=torch.int32)).tolist() == expected


def test_warps_exchange_values_across_a_barrier():
    result = run(REVERSE_THROUGH_SHARED_MEMORY, torch.zeros(64, dtype=torch.int32))
    assert result.tolist() == list(range(63, -1, -1))


def test_a_barrier_orders_global_memory_within_a_block_but_not_between_blocks():
    body = "ld.global.u32 %r2, [%rd1]; bar.sync 0; st.global.u32 [%rd2], %r2;"
    assert run(body, torch.arange(7, 71, dtype=torch.int32)).tolist() == [7] * 64
    with pytest.raises(ptx.Race, match="another block"):
        run(body, torch.zeros(64, dtype=torch.int32), grid=2)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_narrowing_rounds_as_torch_does(name, dtype):
    ties = 1 + torch.arange(58) * torch.finfo(dtype).eps / 4
    values = torch.cat([ties, torch.tensor([-0.0, 1e-40, 3e-6, 65520.0, 3.4e38, -torch.inf])])
    body = f"""
        ld.global.f32 %f1, [%rd2];
        cvt.rn.{name}.f32 %rs1, %f1;
        cvt.f32.{name} %f2, %rs1;
        st.global.f32 [%rd2], %f2;
    """
    assert torch.equal(run(body, values.clone()), values.to(dtype).float())


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("st.global.u32 [%rd2+4], %r1;", ptx.OutOfBounds),
        ("ld.global.u32 %r2, [%rd2+-4];", ptx.OutOfBounds),
        ("st.shared.u32 [scratch+256], %r1;", ptx.OutOfBounds),
        ("ld.global.v2.u32 {%r2, %r3}, [%rd1+4];", ptx.Misaligned),
        ("bra END; sqrt.approx.f32 %f1, %f1; END:", ptx.UnknownInstruction),
        ("add.sat.f32 %f1, %f1, %f1;", ptx.UnknownInstruction),
        ("setp.eq.s32 %p1, %r1, 7; @%p1 ret; bar.sync 0;", ptx.Deadlock),
        (REVERSE_THROUGH_SHARED_MEMORY.replace("bar.sync 0;", ""), ptx.Race),
        (REVERSE_THROUGH_SHARED_MEMORY + "st.shared.u32 [%r2], %r4;", ptx.Race),
        ("ld.global.u32 %r2, [%rd1]; st.global.u32 [%rd2], %r2;", ptx.Race),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_faulty_code_is_refused(body, fault):
    with pytest.raises(fault):
        run(body, torch.zeros(64, dtype=torch.int32))
