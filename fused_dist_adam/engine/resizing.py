"""Follows parameters that got another shape, dtype or device before training began.

An embedding grows when tokens are added, and Lightning Fabric converts a model after its optimizer was built. Torch's
optimizers have no state yet at that point, so they do not mind. We lay the buckets out again, or for another device ask
for a new engine. Either is safe only if all ranks have made the same change. If they have not, nothing is done here,
and all ranks later raise that a parameter was converted.
"""

from __future__ import annotations

import hashlib

from .._platform import process_groups
from ..comm.poll import Poll
from ..domain import Domain
from ..state.param_info import ParamInfo


class Resizing:
    def __init__(self, domain: Domain, name: str) -> None:
        """`name` is the same on all ranks, and new to the job's store."""
        self._domain = domain
        self._name = name
        self._votes = 0
        self.needs_new_engine = False  # all ranks have moved parameters to another device

    def resized(self) -> list[ParamInfo]:
        """Those with a new shape, dtype or device, unless there is state that a new layout would lose."""
        domain = self._domain
        infos = [info for info in domain.infos if info.was_converted()]
        return infos if infos and domain.state.is_blank() else []

    def follow_together(self) -> bool:
        """It is collective. Returns whether the layout has changed."""
        infos = self.resized() if all(info.param.grad is None for info in self._domain.infos) else []
        if len(set(self._domain.topology.gather_objects(_digest(infos)))) > 1 or not infos:
            return False
        self._lay_out(infos)
        return True

    def follow_at_first_gradient(self) -> None:
        """A collective could deadlock inside backward, so ranks vote in the store. Only those with a change wait."""
        infos = self.resized()
        try:
            is_unanimous = self._vote(infos)
        except RuntimeError:  # training needs no store, and that of torch's fake group cannot count
            return
        if is_unanimous:
            self._lay_out(infos)
        if self.needs_new_engine and self._has_to_reduce():  # and a new engine cannot be built inside backward
            raise RuntimeError(
                "the model moved to another device after the optimizer was built, so this backward cannot be reduced "
                "there. Move the model before building the optimizer"
            )

    def _has_to_reduce(self) -> bool:
        mode = self._domain.options.grad_mode
        params = (info.param for info in self._domain.infos)
        return not self._domain.models.wrappers(params) if mode == "auto" else mode != "external"

    def _vote(self, infos: list[ParamInfo]) -> bool:
        topology = self._domain.topology
        self._votes += 1
        poll = Poll(process_groups.job_store(topology.groups[0]), f"{self._name}/shapes/{self._votes}", topology.size)
        if infos:
            return poll.hold(_digest(infos), self._domain.options.checkpoint_timeout) == [_digest(infos)]
        poll.answer(None)
        poll.leave()
        return False

    def _lay_out(self, infos: list[ParamInfo]) -> None:
        domain = self._domain
        for info in infos:
            info.check_conversion()
        if any(info.data.device != info.device for info in infos):
            self.needs_new_engine = True
            return
        has_new_dtypes = any(info.data.dtype != info.dtype for info in infos)
        homeless = domain.unplace(infos)
        for info in infos:
            info.note_conversion()
        domain.place(homeless)
        if has_new_dtypes:  # it may communicate, which is safe now that all ranks are known to be here
            domain.backends.prepare([(info.device, info.precision) for info in infos])


def _digest(infos: list[ParamInfo]) -> str:
    """It is the same on ranks that have made the same changes."""
    facts = [
        (info.row, info.data.shape, info.data.stride(), info.data.dtype, info.data.device == info.device)
        for info in infos
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
