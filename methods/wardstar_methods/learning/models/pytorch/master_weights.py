"""Float32 master weights for a PyTorch module, stored as one flat vector."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from wardstar.errors import ScriptError
from wardstar_methods.learning.models.pytorch.signature import FixedTensors, ModelSignature
from wardstar_methods.learning.strategies.local_training import Vector


class MasterWeights:
    """A module's trainable parameters and updated buffers as one flat float32 vector.

    Float32 parameters are views of the vector. Parameters of other types are copies, refreshed before each forward
    pass.
    """

    def __init__(self, model: torch.nn.Module, signature: ModelSignature, device: torch.device) -> None:
        self._model, self._signature = model, signature
        state = model.state_dict(keep_vars=True)
        tensors = {names[0]: state[names[0]] for names in signature.moving}
        ends = accumulate(tensor.numel() for tensor in tensors.values())
        self.slices = {name: slice(end - tensors[name].numel(), end) for name, end in zip(tensors, ends, strict=True)}
        self.weights = torch.empty(signature.parameters + signature.buffers, device=device)
        self.gradient = torch.empty(signature.parameters, device=device)
        self.parameters = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        self._buffer_names = [name for name in tensors if name not in self.parameters]
        self.master_tensors = self.build_parameter_views(self.weights, self.gradient)
        self._copies: list[tuple[Tensor, Any]] = []
        for parameter, master in zip(self.parameters.values(), self.master_tensors, strict=True):
            if parameter.dtype == torch.float32:
                parameter.data, parameter.grad = master.data, master.grad
            else:
                self._copies.append((parameter, master))

    def build_parameter_views(self, weights: Tensor, gradient: Tensor) -> list[Tensor]:
        """Return views of the flat `weights` in the parameters' shapes, with views of `gradient` as their `grad`."""
        views = []
        for name, parameter in self.parameters.items():
            views.append(view := weights[self.slices[name]].view(parameter.shape).requires_grad_())
            view.grad = gradient[self.slices[name]].view(parameter.shape)
        return views

    @torch.no_grad()
    def load_weights(self, weights: Vector, fixed_tensors: FixedTensors) -> None:
        """Load `weights` and the raw `fixed_tensors` into the module.

        Raise ScriptError if a fixed tensor has the wrong size.
        """
        self.weights.copy_(torch.from_numpy(weights))
        self._refresh_copies()
        state = self._model.state_dict()
        for name in self._buffer_names:
            values = self.weights[self.slices[name]].view(state[name].shape)
            state[name].copy_(values if state[name].is_floating_point() else values.round())
        for name in self._signature.fixed:
            if len(fixed_tensors[name]) != state[name].nbytes:
                raise ScriptError(f"the hub's `{name}` differs in size from the model's tensor")
            state[name].copy_(
                torch.from_numpy(fixed_tensors[name].copy()).view(state[name].dtype).view(state[name].shape)
            )

    def read_weights(self) -> Vector:
        """Return the flat vector, updated with the current values of the module's buffers."""
        state = self._model.state_dict()
        for name in self._buffer_names:
            self.weights[self.slices[name]] = state[name].flatten()
        return self.weights.cpu().numpy()

    def begin_step(self) -> None:
        """Refresh the parameter copies and zero the gradient. Call this before a forward pass that needs a gradient."""
        self._refresh_copies()
        self.gradient.zero_()

    def accumulate_gradient(self, loss: Tensor) -> None:
        """Backpropagate `loss`, and add the result to `gradient`."""
        loss.backward()  # type: ignore[no-untyped-call]
        for parameter, master in self._copies:
            if parameter.grad is not None:
                master.grad += parameter.grad
                parameter.grad = None

    def _refresh_copies(self) -> None:
        for parameter, master in self._copies:
            parameter.data.copy_(master.data)
