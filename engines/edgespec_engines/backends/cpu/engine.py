"""The `Engine` on our own kernel. A token's logits are the same to the bit in any pass."""

import ctypes
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.backends.cpu.head_arrays import KernelArrays
from edgespec_engines.backends.cpu.kernel import address, fields, load_kernel
from edgespec_engines.backends.cpu.network import Network
from edgespec_engines.backends.cpu.paging import Paging
from edgespec_engines.heads.head import Head, Host
from edgespec_engines.heads.loading import load_head
from edgespec_engines.heads.source import source_maker
from edgespec_engines.interface import Capacity, Output, SequenceInput, Tokenizer, split_logits
from edgespec_engines.kv.budget import fit_capacity, no_room_for
from edgespec_engines.kv.cache import KVCache
from edgespec_engines.kv.groups import Groups
from edgespec_engines.kv.layout import Layout
from edgespec_engines.machine.memory import spare_ram_tokens
from edgespec_engines.models.config.architecture import Config, context_limit
from edgespec_engines.models.files import Model
from edgespec_engines.models.folder import read_config
from edgespec_engines.states import walk
from edgespec_engines.states.cache import StateCache
from edgespec_engines.states.recurrence import Recurrence
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.errors import ModelError
from edgespec_protocols.sampling.sampler import Logits
from edgespec_protocols.wire.messages import Placement


class _Segment(ctypes.Structure):
    """One sequence's rows and page tables, as attention.h reads them."""

    _fields_ = fields(pointers="pages", integers="trunk_length num_slots first_row num_rows")


class _Layout(ctypes.Structure):
    """The rows of a whole pass, as pass.h reads them."""

    _fields_ = (
        *fields(pointers="walks steps", integers="num_walks"),
        *fields(
            pointers="caches segments positions node_positions output_rows",
            integers="num_segments num_rows max_nodes num_outputs",
        ),
        *fields(pointers="logit_panels", integers="num_logit_panels"),
    )


class _Taps(ctypes.Structure):
    """Where a pass leaves the hidden states that a head reads, as pass.h has it."""

    _fields_ = fields(pointers="layer_ids features", integers="count")


class _StateStage(NamedTuple):
    """A `StateStage`, as recurrence.h reads it."""

    kind: Recurrence
    num_layers: int

    def new_state(self) -> NDArray[np.float32]:
        return np.zeros((self.num_layers, *self.kind.state_shape), np.float32)

    def new_records(self, num_nodes: int) -> NDArray[np.float32]:
        by_node = np.empty((num_nodes, self.num_layers, self.kind.num_inputs), np.float32)
        return by_node.swapaxes(0, 1)


class CpuEngine(KVCache):
    """An `Engine` that runs each pass in one call to our kernel, and its draft head if any."""

    def __init__(self, model: Model, capacity: Capacity, threads: int) -> None:
        """Raises `ModelError`."""
        self.name, self._dtype, self.threads = model.name, model.dtype or "bf16", threads
        self._kernel, config = load_kernel(), read_config(model.path)
        self.backend = f"{self._kernel.name} {bool(model.head)}"  # a head reads along in each pass
        self.placement = Placement("cpu", Placement.CPU, self._dtype)
        try:
            self._network = Network(self._kernel, model.path, config, self._dtype)
            self.head = self._load_head(Path(model.head), config, capacity) if model.head else None
        except MemoryError:
            raise ModelError(
                f"There is not enough memory for {model.name}. Choose a smaller model or dtype."
            ) from None
        except (OSError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            raise ModelError(
                f"The files in {model.path} are damaged or incomplete ({error!r}). "
                "Download them again."
            ) from None
        self.tokenizer: Tokenizer = FolderTokenizer(model.path)
        network, head_stages = self._network, self.head.stages if self.head else ()
        paging = Paging(network, self._dtype, self._kernel.lanes)
        groups = Groups([*paging.stages, *head_stages])
        num_affordable = spare_ram_tokens(groups.bytes_per_token().total())
        capacity = fit_capacity(capacity, groups, context_limit(config), num_affordable)
        stages = [_StateStage(kind, network.num_recurrent_layers) for kind in network.recurrences]
        try:
            super().__init__(groups, capacity, StateCache(stages, self.tokenizer.end_tokens))
        except MemoryError:
            raise no_room_for(capacity) from None
        self._caches = paging.describe(self.storage)
        self.head_source = source_maker(self.head, self.sequences) if self.head else None

    def forward(self, inputs: Sequence[SequenceInput]) -> list[Output]:
        head = self.head if any(one.has_head for one in inputs) else None
        try:
            layout = self.extend(inputs)
            logits, features = self._run(
                layout, head.layer_ids if head else (), self._panels(inputs)
            )
            if head:
                head.read(layout, features)
            return split_logits(inputs, logits)
        except MemoryError as error:
            cause = str(error) or "memory ran out"
            raise ModelError(f"A pass of {self.name} failed: {cause}.") from None

    def close(self) -> None:
        self.clear()
        self.storage.free()
        vars(self).pop("_network", None)
        self.head = self.head_source = None

    def _load_head(self, folder: Path, config: Config, capacity: Capacity) -> Head:
        arrays, network = KernelArrays(self._kernel, self._dtype, self.threads), self._network
        unembed = arrays.packed(network.structure.unembedding, network)
        host = Host(arrays, network.embed, unembed, capacity.max_sequences)
        return load_head(folder, config, host)

    def _panels(self, inputs: Sequence[SequenceInput]) -> NDArray[np.int64] | None:
        """Return the panels of the output layer that have wanted tokens, or None for all."""
        asked = [one.wanted_tokens for one in inputs if one.num_outputs]
        wanted = [mask for mask in asked if mask is not None]
        if not wanted or len(wanted) < len(asked):
            return None
        is_wanted = reduce(np.logical_or, wanted)[: self._network.structure.unembedding.num_outputs]
        starts = np.arange(0, len(is_wanted), 2 * self._kernel.lanes)
        return np.flatnonzero(np.logical_or.reduceat(is_wanted, starts)).astype(np.int64)

    def _run(
        self, layout: Layout, layer_ids: Sequence[int], panels: NDArray[np.int64] | None
    ) -> tuple[Logits, NDArray[np.float32]]:
        """Return the logits, and `[rows, layers * width]`: the outputs of some layers."""
        segments = (_Segment * len(layout.segments))()
        pages = np.asarray(layout.pages, np.int32)
        for index, (one, rows, first_page) in enumerate(layout.segments):
            lengths = one.trunk_length, one.num_slots, rows.start, len(rows)
            segments[index] = _Segment(address(pages[first_page:]), *lengths)
        lists = layout.positions, layout.node_positions, layout.output_rows
        arrays = [np.asarray(numbers, np.int64) for numbers in lists]
        counts = len(segments), *layout.node_positions.shape, len(layout.output_rows)
        tables = walk.tabulate(layout.walks, len(self._network.recurrences), address)
        routes = *map(address, tables), len(layout.walks)
        caches = ctypes.addressof(self._caches), ctypes.addressof(segments)
        structure = _Layout(*routes, *caches, *map(address, arrays), *counts)
        network = self._network.structure
        logits = np.empty((len(layout.output_rows), network.unembedding.width), np.float32)
        if panels is not None:
            structure.logit_panels, structure.num_logit_panels = address(panels), len(panels)
            logits.fill(-np.inf)
        embeddings = self._network.embed(layout.tokens)
        tapped = np.asarray(layer_ids, np.int64)
        features = np.empty((len(embeddings), len(tapped) * embeddings.shape[1]), np.float32)
        taps = _Taps(address(tapped), address(features), len(tapped))
        arguments = network, structure, embeddings, logits, taps
        self._kernel.call("run", self.threads, *arguments)
        return logits[:, : network.unembedding.num_outputs], features
