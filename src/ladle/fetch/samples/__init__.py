"""Collates, pads and stores samples, and represents their failures and a loader's statistics."""
