"""The tensors that autograd saves for the backward pass."""

import threading
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, UntypedStorage

from tierd_client import private
from tierd_client.backing import leftovers
from tierd_client.runtime import Runtime
from tierd_client.saved import Saved
from tierd_client.units import LEAST_BYTES, PACK_BYTES, SMALL_BYTES, Kind, Member, State, Unit, member_for


class _MidOp:
    """See Note [Ops in flight]."""

    __slots__ = ("_threads",)

    def __init__(self, threads: set[int]) -> None:
        self._threads = threads

    def __enter__(self) -> None:
        self._threads.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self._threads.discard(threading.get_ident())


class Activations:
    def __init__(self, runtime: Runtime) -> None:
        self.saved_any = self.loaded_any = False
        """In this step."""
        self._runtime = runtime
        self._pack: Unit | None = None
        self._packs: list[Unit] = []
        """Since the block began."""
        self._kept: list[weakref.ref[Saved]] = []
        """Not managed, since the plan keeps them. See Note [Skimming]."""
        self._may_keep = not runtime.options.recompute
        runtime.budget.adopt_kept = self._adopt_kept

    def new_step(self) -> None:
        self._adopt_kept()
        self.saved_any = self.loaded_any = False
        self._may_keep = not self._runtime.options.recompute
        self.start_block()

    def start_block(self) -> None:
        self._pack, self._packs = None, []

    def end_block(self) -> None:
        """A unit is dropped whole, so what is still in use leaves the block's packs."""
        runtime = self._runtime
        runtime.residency.collect()
        for unit in self._packs:
            kept = [member for member in unit.members if not member.is_only_saved()]
            if 0 < len(kept) < len(unit.members):
                other = runtime.residency.split(unit, kept, ("kept", unit.key))
                if runtime.pacer.recorder:
                    runtime.pacer.recorder.split(unit, other)
        self.start_block()

    def keep_input(self, tensor: Tensor, key: Hashable, site: str) -> Saved:
        """For a tape. It is no use in the step's order, since steps that tape nothing do not see it."""
        runtime, storage = self._runtime, tensor.untyped_storage()
        with runtime.shield:
            saved, member = Saved(tensor), runtime.roster.find(storage)
            is_new = member is None and storage.nbytes() >= SMALL_BYTES
            if is_new and (member := self._add(tensor, storage, key, site)):
                member.unit.is_only_an_input = True
                runtime.roster.touch(member.unit)
                if runtime.pacer.recorder:
                    runtime.pacer.recorder.used(member.unit)
            if member:
                saved.join(member)
            return saved

    def pack(self, tensor: Tensor) -> Saved:
        runtime = self._runtime
        if self._may_keep and type(tensor) is Tensor and (saved := self._keep(tensor)):
            return saved
        storage = private.plain_storage(tensor)
        if storage is None:
            return self._pack_wrapper(tensor)
        with runtime.shield, _MidOp(runtime.residency.mid_op), private.unguarded():
            return self._pack_plain(tensor, storage)

    def _keep(self, tensor: Tensor) -> Saved | None:
        """The short way, for one that the plan keeps. Most take it, so it calls as little as it can."""
        runtime = self._runtime
        skimmer, stack, counts = runtime.pacer.skimmer, runtime.scopes.stack, runtime.pacer.counts
        if skimmer is None or not stack or runtime.shield.turns:
            return None
        scope = stack[-1]
        event = "save", scope.site
        key = event, counts.get(event, 0) + 1
        if key not in skimmer.script.staying:
            return None
        try:
            nbytes = tensor.untyped_storage().nbytes()
        except RuntimeError:  # It is sparse, or the like.
            return None
        saved = Saved(tensor, key, scope.name or "the model")
        counts[event], self.saved_any = key[1], True
        self._kept.append(weakref.ref(saved))
        if not skimmer.skim(key, nbytes):
            with runtime.shield, _MidOp(runtime.residency.mid_op), private.unguarded():
                runtime.use(key, None, nbytes)
        return saved

    def _adopt_kept(self) -> None:
        kept, self._kept = self._kept, []
        with private.unguarded():
            for saved in filter(None, (ref() for ref in kept)):
                self._may_keep = False
                if (storage := private.plain_storage(saved.tensor)) is not None:
                    found = self._runtime.roster.find(storage)
                    if member := found or self._add(saved.tensor, storage, saved.key, saved.site):
                        saved.join(member)

    def _pack_plain(self, tensor: Tensor, storage: UntypedStorage) -> Saved:
        runtime = self._runtime
        saved, scope = Saved(tensor), runtime.scopes.top
        self.saved_any = True
        if not runtime.active or scope is None:
            return saved
        member = runtime.roster.find(storage)
        nbytes = member.nbytes if member else storage.nbytes()
        # Counted even if it is too small, so that keys do not depend on the size of the batch.
        saved.key = runtime.pacer.key_for(("save", scope.site), nbytes)
        member = member or self._add(tensor, storage, saved.key, scope.name or "the model")
        if member is None:
            return saved
        saved.site = scope.name or "the model"
        saved.join(member)
        if member.unit.is_only_an_input:  # It gets the key that it has in steps that tape nothing.
            member.unit.is_only_an_input = False
            runtime.roster.rename(member.unit, saved.key)
        runtime.use(saved.key, member.unit, nbytes)
        return saved

    def unpack(self, saved: Saved) -> Tensor:
        runtime, member, tensor = self._runtime, saved.member, saved.tensor
        if private.version(tensor) != saved.version:  # Hooks turn off autograd's own check.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: [{tensor.type()} {list(tensor.shape)}] is at version {private.version(tensor)}; "
                f"expected version {saved.version} instead."
            )
        self.loaded_any = True
        if saved.inner:
            return self._unpack_wrapper(saved)
        if member is None and saved.site and runtime.active and not runtime.options.recompute:
            return self._unpack_kept(saved)
        if member is None or not runtime.active:
            if runtime.in_slice:
                with runtime.shield:  # A turn all the same, or it would run ahead of a slice with more rows.
                    pass
            if saved.recompute:
                saved.recompute()
            leftovers.restore(tensor)
            return tensor
        with runtime.shield:
            if member.unit.kind is not Kind.ACTIVATION or member.visible:
                member.rest()
            runtime.backward_site = saved.site
            runtime.use(runtime.pacer.key_for(("load", saved.key)), member.unit)
            if saved.recompute:
                saved.recompute()
                runtime.bring(member.unit)
            return tensor.detach()  # An alias, which keeps the storage in place while it is used.

    def _unpack_kept(self, saved: Saved) -> Tensor:
        runtime = self._runtime
        skimmer, counts = runtime.pacer.skimmer, runtime.pacer.counts
        runtime.backward_site, event = saved.site, ("load", saved.key)
        if skimmer and skimmer.skim((event, count := counts.get(event, 0) + 1), 0):
            counts[event] = count
            return saved.tensor
        with runtime.shield:
            alias = saved.tensor.detach()  # Making room may adopt it, and must then leave it in place.
            runtime.use(runtime.pacer.key_for(event), None)
            return alias

    def _pack_wrapper(self, tensor: Tensor) -> Saved:
        """If it wraps model state, its inner tensors become known aliases."""
        runtime, saved = self._runtime, Saved(tensor)
        with runtime.shield, private.unguarded():
            scope = runtime.scopes.top
            for part in private.inner_tensors(saved.tensor) if runtime.active and scope else ():
                if (member := runtime.member(part)) and member.visible:
                    member.add_view(part)
                    saved.inner = (*saved.inner, part)
            if scope and saved.inner:
                self.saved_any, saved.site = True, scope.name or "the model"
                saved.key = runtime.pacer.key_for(("save", scope.site))
        return saved

    def _unpack_wrapper(self, saved: Saved) -> Tensor:
        runtime, aliases = self._runtime, []
        with runtime.shield, private.unguarded():
            for part in saved.inner:
                leftovers.restore(part)
                if runtime.active and (member := runtime.member(part)):
                    member.rest()
                    runtime.backward_site = saved.site
                    runtime.use(runtime.pacer.key_for(("load", saved.key)), member.unit)
                    aliases.append(part.detach())
        tensor = saved.tensor.detach()
        weakref.finalize(tensor, aliases.clear)  # They keep the storages in place while it is used.
        return tensor

    def _add(self, tensor: Tensor, storage: UntypedStorage, key: Hashable, site: str) -> Member | None:
        runtime, nbytes, base = self._runtime, storage.nbytes(), private.base(tensor)
        if (
            nbytes < LEAST_BYTES
            or not (Kind.ACTIVATION in runtime.options.offload or runtime.options.recompute)
            or storage.device != runtime.device.torch_device
            or not storage.resizable()
            or isinstance(base, torch.nn.Parameter)
            or member_for(storage)
        ):
            return None
        unit = self._open_pack(key) if nbytes < SMALL_BYTES else None
        if unit is None:
            unit = runtime.roster.new_unit(key, Kind.ACTIVATION)
            if nbytes < SMALL_BYTES:
                self._pack = unit
                self._packs += [unit] if runtime.options.recompute else []
        member = runtime.roster.add(storage, f"an activation of {site}", unit)
        if (
            torch.is_autocast_enabled(storage.device.type)
            and (leaf := private.leaf_before_cast(base)) is not None
        ):
            self._note_cast(member, base, leaf)
        return member

    def _open_pack(self, key: Hashable) -> Unit | None:
        """The one that the plan has it in, or else the last, if that has room."""
        runtime, follower = self._runtime, self._runtime.pacer.follower
        planned = follower.script.activation_at.get(key) if follower and not runtime.pacer.recorder else None
        if planned == key:
            return None
        for unit in (runtime.roster.by_key.get(planned), self._pack):
            if unit and 0 < unit.nbytes < PACK_BYTES and unit.state is State.RESIDENT:
                return unit
        return None

    def _note_cast(self, member: Member, cast: Tensor, leaf: Tensor) -> None:
        """Autocast's cache keeps this copy of a weight, and clearing the cache would change bits."""
        if not member.is_on_gpu:
            member.visible, member.resting_aliases = True, 1
        elif (weight := self._runtime.member(leaf)) and any(owner is leaf for owner in weight.live_owners()):
            member.visible, member.cast_of = True, weight
            member.add_view(cast)
            weight.casts = [*weight.cached_casts(), member]
