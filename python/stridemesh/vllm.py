"""The weight transfer backend "stridemesh" of vLLM, which finds it through an entry point.

Its workers subscribe to a stridemesh.torch.Publisher. See docs/weight-sync.md.
"""

import glob
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer import WeightTransferEngine
from vllm.distributed.weight_transfer.base import WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from .torch import Subscriber


@dataclass
class InitInfo(WeightTransferInitInfo):
    """What vLLM's `init_weight_transfer_engine()` takes as "init_info".

    Args:
        ticket: The path of the Publisher's ticket, or its text.
        keep: Glob patterns of the weights that may stay unwritten.
        strict: Whether any other weight that nothing writes is an error.
    """

    ticket: str = field(repr=False)
    keep: Sequence[str] = ()
    strict: bool = True


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    """What vLLM's `update_weights()` takes as "update_info".

    Args:
        version: The lowest version that will do. By default any will, and the newest is pulled.
        timeout: The most seconds to wait for it.
    """

    version: int | None = None
    timeout: float | str | None = None


class Engine(WeightTransferEngine[InitInfo, UpdateInfo]):
    """Pulls into the weights while vLLM's direct reload has them in the checkpoint's layout.

    vLLM makes one in each worker and calls its methods, so a program only names the backend.
    """

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    # The version that the last update brought.
    version: int | None = None
    _info: InitInfo | None = None
    _subscriber: Subscriber | None = None
    _loaded: Sequence[str] = ()

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """Keeps the ticket and the options. The first update connects to the trainer."""
        reload.check_plannable(self.model)
        self.shutdown()
        self._info = init_info

    def start_weight_update(self) -> None:
        """Has vLLM put the weights back into the checkpoint's layout."""
        if self._info is None:
            raise RuntimeError("[stridemesh] call init_weight_transfer_engine() first")
        reload.start_reload(self.model)

    def _padded(self) -> dict[str, torch.Tensor]:
        """The weights in which what the loaders skip is padding, as vLLM declares."""
        weights = self.model.named_parameters(remove_duplicate=False)
        return {name: w for name, w in weights if getattr(w, "fill_on_reload", False)}

    def _load_weights(self, weights: list[tuple[str, torch.Tensor]]) -> None:
        for tensor in self._padded().values():
            tensor.data.zero_()
        self._loaded = list(self.model.load_weights(weights) or ())

    def receive_weights(self, update_info: UpdateInfo) -> None:
        """Pulls the newest version. The first call records the model's `load_weights()`."""
        if self._info is None:
            raise RuntimeError("[stridemesh] call init_weight_transfer_engine() first")
        if self._subscriber is None:
            keep = self._info.keep
            if not isinstance(keep, str):  # The Subscriber refuses a string.
                keep = [*keep, *map(glob.escape, self._padded())]
            self._subscriber = Subscriber(
                self._info.ticket,
                load_weights=self._load_weights,
                model=self.model,
                keep=keep,
                strict=self._info.strict,
                process_group=get_world_group().device_group,
            )
        earlier = self._subscriber.version
        self.version = self._subscriber.pull(update_info.version, update_info.timeout)
        # Even a version that we have had must be written, since vLLM has processed that copy.
        if self.version == earlier:
            self.version = self._subscriber.pull(timeout=update_info.timeout, again=True)
        for name in self._loaded:
            mark_loaded(self.model, name)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Calls `receive_weights()` with the fields of an `UpdateInfo`, and waits for the GPU."""
        # vLLM's own waits for an accelerator, and raises where there is none.
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def finish_weight_update(self) -> None:
        """Has vLLM process the new weights for its kernels."""
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """Disconnects from the trainer."""
        if self._subscriber is not None:
            self._subscriber.close()
        self._subscriber = None
