"""Every bound, in one place."""

import math
from dataclasses import dataclass, fields

from backstream.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds for one agent on one node. `docs/limits.md` says what happens at each."""

    # Claude
    stream_idle_s: float = 300
    max_attempts: int = 5
    retry_base_s: float = 0.5
    max_retry_wait_s: float = 300
    max_steps: int = 50
    max_request_bytes: int = 20_000_000

    # Tools and hooks
    tool_timeout_s: float = 120
    hook_timeout_s: float = 30
    approval_expiry_s: float = 86_400
    max_result_chars: int = 100_000
    max_card_bytes: int = 1_000_000
    max_running_tools: int = 4096
    max_running_calls_per_tool: int = 2048
    max_running_tools_per_user: int = 1024

    # Clients
    max_frame_bytes: int = 2_000_000
    max_context_bytes: int = 16_000
    max_queued_messages: int = 100
    max_file_bytes: int = 30_000_000
    max_files_per_message: int = 20
    max_uploads_per_minute: int = 120
    max_commands_per_minute: int = 3000
    max_connects_per_minute: int = 3000
    max_connections: int = 20_000
    max_connections_per_user: int = 2000
    max_running_turns: int = 5000
    max_running_turns_per_user: int = 250
    max_viewer_backlog: int = 2000
    send_timeout_s: float = 60
    heartbeat_s: float = 15
    auth_recheck_s: float = 60

    # Failures and shutdown
    sweep_s: float = 2
    store_outage_s: float = 60
    max_recoveries: int = 3
    max_recovery_age_s: float = 86_400
    drain_s: float = 8
    drain_tools_s: float = 20

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise ConfigError(f"Limits.{field.name} must be finite and above 0, not {value!r}.")
