"""Memory figures, in MB of 10**6 bytes. They come from Linux's /proc."""

from pathlib import Path


def tree_pss():
    """This process and its descendants, with each shared page divided among its users."""
    import psutil

    root = psutil.Process()
    return sum(p.memory_full_info().pss for p in [root, *root.children(recursive=True)]) / 1e6


def peak_rss():
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def reset_peak_rss():
    """Lower the peak to the present size, so that a peak during imports hides nothing."""
    Path("/proc/self/clear_refs").write_text("5")
