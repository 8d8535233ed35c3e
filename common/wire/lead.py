"""A lead's calls to the coordinator: JSON over the sites' port, each signed with the lead's key."""

import hashlib

SERVICE, METHOD = "fedprompt.Lead", "Call"
KEY_HEADER, TIME_HEADER, SIGNATURE_HEADER = "lead-key-bin", "lead-time", "lead-signature-bin"
# A call may be this much older or younger than the coordinator's clock says.
CLOCK_SECONDS = 300
# Of a run folder's file, in one call.
PIECE_BYTES = 2**21


def signed_text(time: str, request: bytes) -> bytes:
    """It names the service, so that no signature of a site's call can pass for one."""
    return f"{SERVICE} {time} {hashlib.sha256(request).hexdigest()}".encode()
