"""Runs the REPL in a pseudo-terminal and emulates its screen."""

import os
import re
import sys
import time

import pexpect
import pyte

TIMEOUT_SECONDS = 180
UP, ALT_ENTER, CTRL_C, CTRL_D, CTRL_R = "\x1b[A", "\x1b\r", "\x03", "\x04", "\x12"


class Terminal:
    def __init__(self, directory, *arguments, lines=100, shell_suffix="", **environment):
        self.screen = pyte.Screen(80, lines)
        self.raw = ""
        self._stream = pyte.Stream(self.screen)
        inherited = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "VISUAL", "LESS")}
        self.child = pexpect.spawn(
            "sh",
            ["-c", f'exec "$@" {shell_suffix}', "sh", sys.executable, "-m", "dmql", *arguments],
            cwd=directory,
            env=inherited | {"TERM": "xterm", "DMQL_HISTORY": str(directory / "history")} | environment,
            dimensions=(lines, 80),
            encoding="utf-8",
        )
        self.child.delaybeforesend = None
        # The prompt asks the terminal where its cursor is.
        self.screen.write_process_input = self.child.send

    def __enter__(self):
        self.wait_for_prompt()
        return self

    def __exit__(self, *exception):
        self.child.close(force=True)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    @property
    def current_input(self):
        """The cursor's line, up to the cursor."""
        return self.screen.display[self.screen.cursor.y][: self.screen.cursor.x]

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"timed out; screen contents:\n{self.text}"
            try:
                output = self.child.read_nonblocking(65536, timeout=0.2)
            except pexpect.TIMEOUT:
                continue
            except pexpect.EOF:
                raise AssertionError(f"dmql exited; screen contents:\n{self.text}") from None
            self.raw += output
            self._stream.feed(output)

    def wait_for_text(self, pattern):
        self.wait_until(lambda: re.search(pattern, self.text, re.MULTILINE))

    def wait_for_prompt(self, after=0):
        """Wait for a new prompt, which enables bracketed paste, in the output after offset `after`."""
        self.wait_until(lambda: "\x1b[?2004h" in self.raw[after:] and self.current_input == "dmql> ")

    def send(self, keys):
        self.child.send(keys)

    def type_text(self, line):
        self.send(line)
        self.wait_until(lambda: self.current_input.endswith(line[-40:]))

    def submit_keys(self, keys="\r"):
        """Send `keys`, wait for the next prompt, and return the screen text."""
        before = len(self.raw)
        self.send(keys)
        self.wait_for_prompt(before)
        return self.text

    def clear_screen(self):
        self.submit_keys("\x0c")

    def run_line(self, line):
        self.clear_screen()
        return self.submit_keys(f"{line}\r")

    def exit_repl(self, keys=CTRL_D):
        self.send(keys)
        self.child.expect(pexpect.EOF, timeout=TIMEOUT_SECONDS)
        return self.child.wait()
