"""Drawing groups of answers from a policy."""

from offtarget.policy import Policy
from offtarget.sampling.interface import Sampler
from offtarget.sampling.torch_sampler import TorchSampler
from offtarget.sampling.vllm_sampler import VllmSampler
from offtarget.settings import Settings

__all__ = ["Sampler", "TorchSampler", "make_sampler"]


def make_sampler(policy: Policy, settings: Settings) -> Sampler:
    """The sampler that `settings.sampler` names."""
    return (VllmSampler if settings.sampler == "vllm" else TorchSampler)(policy, settings)
