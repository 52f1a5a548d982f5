"""Starting a host's children, and hearing of their ends."""

from __future__ import annotations

import _signal
import os
import resource

from rota._launch import variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from rota._model.launch import Launch

_RESETTABLE = tuple(_signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP})
PIPE_BYTES = 2**20
_USUAL_PIPE_BYTES = 2**16
_ENOEXEC = 8
_SPARE_FILES = 256


class CannotStart(Exception):
    def __init__(self, message: str, exit_code: int = 126) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def enter(cwd: str) -> None:
    """A child takes its directory from the host."""
    try:
        os.chdir(cwd)
    except OSError as error:
        raise CannotStart(f"cannot enter the directory {cwd}: {error.strerror}") from None


def find(command: str, environment: dict[str, str]) -> str:
    """The file that a shell in the current directory would run."""
    folders = [""] if "/" in command else environment.get("PATH", os.defpath).split(":")
    files = [path for folder in folders if os.path.isfile(path := os.path.join(folder, command))]
    if found := next((path for path in files if os.access(path, os.X_OK)), None):
        return os.path.abspath(found)
    if files:
        raise CannotStart(f"cannot run {command}: Permission denied")
    raise CannotStart(f"no such command: {command}", 127)


def command_of(
    launch: Launch, number: int, environment: dict[str, str], cwd: str
) -> tuple[str, list[str], dict[str, str]]:
    """A program's file, words and environment, whose PWD is its directory."""
    program = launch["programs"][number]
    cwd = os.path.normpath(os.path.join(cwd, program.get("cwd", "")))
    enter(cwd)
    environment = {**environment, **program.get("env", {}), "PWD": cwd}
    if prefix := program.get("prefix") or launch.get("prefix"):
        environment = variables.with_prefix(environment, os.path.abspath(prefix))
    words = [*(program.get("container") or launch.get("container", ())), *program["command"]]
    return find(words[0], environment), words, environment


def allow_files(count: int) -> None:
    """So many more than are open. Ranks inherit the limit, so it is raised only when it must be."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < hard and soft < len(os.listdir("/proc/self/fd")) + count + _SPARE_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def widen(fd: int, moved_bytes: int) -> None:
    """A pipe that has just been full gets more room, so that data moves in fewer messages.

    Not every pipe, since an account has only so much of that room.
    """
    if moved_bytes == _USUAL_PIPE_BYTES:
        import fcntl

        try:
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        except OSError:
            return


def signal_group(pid: int, number: int) -> bool:
    """Whether it has any process left."""
    try:
        os.killpg(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class Children:
    def __init__(self) -> None:
        self._on_exit: dict[int, Callable[[int], object]] = {}

    def spawn(
        self,
        path: str,
        words: list[str],
        environment: dict[str, str],
        streams: Sequence[int],
        on_exit: Callable[[int], object],
    ) -> int:
        """It leads a process group. `on_exit` hears its code, or the negative of the signal that it died of."""
        actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(streams)]
        try:
            pid = os.posix_spawn(
                path, words, environment, file_actions=actions, setpgroup=0, setsigdef=_RESETTABLE, setsigmask=()
            )
        except OSError as error:
            if error.errno == _ENOEXEC and path != "/bin/sh":  # As a shell would, take it for a shell script.
                return self.spawn(
                    "/bin/sh", ["sh", "-c", 'exec "$0" "$@"', path, *words[1:]], environment, streams, on_exit
                )
            if isinstance(error, FileNotFoundError):
                raise CannotStart(f"the interpreter or loader that {path} names is missing", 127) from None
            raise CannotStart(f"cannot run {path}: {error.strerror}") from None
        self._on_exit[pid] = on_exit
        return pid

    def spawn_on_terminal(
        self,
        path: str,
        words: list[str],
        environment: dict[str, str],
        streams: Sequence[int],
        on_exit: Callable[[int], object],
    ) -> int:
        """As the leader of a session on `streams`; with none, in the foreground of the host's own terminal.

        It inherits the same descriptors as any rank, which `subprocess` would close.
        """
        import fcntl
        import termios

        if not (pid := os.fork()):
            try:
                for target, fd in enumerate(streams):
                    os.dup2(fd, target)
                if streams:
                    os.setsid()
                    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
                else:
                    os.setpgid(0, 0)
                    os.tcsetpgrp(0, os.getpid())
                for number in _RESETTABLE:
                    _signal.signal(number, _signal.SIG_DFL)
                os.execve(path, words, environment)
            except OSError as error:
                os.write(2, os.fsencode(f"rota: cannot run {path}: {error.strerror}\n"))
            finally:
                os._exit(126)
        self._on_exit[pid] = on_exit
        return pid

    def reap(self) -> None:
        while self._on_exit:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if on_exit := self._on_exit.pop(pid, None):
                on_exit(os.waitstatus_to_exitcode(status))
