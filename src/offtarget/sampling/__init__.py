"""Drawing groups of answers from a policy."""

from offtarget.sampling.interface import Sampler
from offtarget.sampling.torch_sampler import TorchSampler

__all__ = ["Sampler", "TorchSampler"]
