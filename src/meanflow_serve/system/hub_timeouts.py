"""Caps the Hugging Face Hub timeouts at a value that the operating system supports."""

MAX_HUB_TIMEOUT_SECONDS = 24 * 3600


def cap_hub_timeouts() -> None:
    """Caps the timeouts at MAX_HUB_TIMEOUT_SECONDS. Call it before any download.

    Users of slow mirrors set them to decades. Linux's poll() accepts at most 24 days, and with a
    longer timeout the Hub's HTTP client fails to connect.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(
        constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS
    )
