"""heedful's attention in diffusers' UNets, VAEs and transformers. See docs/diffusers.md."""

from heedful.integrations.diffusers._models import restore, use

__all__ = ["restore", "use"]
