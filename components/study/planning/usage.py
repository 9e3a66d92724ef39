"""What an arm's tools and judges use."""

from rlscale.components.drivers.builtin.usage import Usage, has_tools_or_judges

__all__ = ["Usage", "has_tools_or_judges"]
