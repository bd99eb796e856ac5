"""Taking an adapter off a model again, so that one base model serves many checkpoints."""

from collections.abc import Iterable

from torch import Tensor, nn


class Snapshot:
    """A model's modules and parameters before it was given an adapter.

    PEFT's own `unload` leaves behind what an adapter did to the base weights: trained biases, saved
    embeddings, and the part that PiSSA subtracts. Only such weights are copied here.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._attributes = model, set(vars(model))
        self._contents = [
            (module, dict(module._modules), dict(module._parameters)) for module in model.modules()
        ]
        self._trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
        self._values: dict[Tensor, Tensor] = {}

    def keep(self, parameters: Iterable[Tensor]) -> None:
        """Copy those of `parameters` that are the base model's, before they change."""
        for parameter in parameters:
            if parameter in self._trainable and parameter not in self._values:
                self._values[parameter] = parameter.detach().to("cpu", copy=True)

    def restore(self) -> None:
        for module, children, parameters in self._contents:
            vars(module).update(_modules=dict(children), _parameters=dict(parameters))
        for parameter, trainable in self._trainable.items():
            parameter.requires_grad_(trainable).grad = None
        for changed, value in self._values.items():
            changed.data = value.to(changed)
        for name in set(vars(self._model)) - self._attributes:
            delattr(self._model, name)
