"""The system's Chromium, kept from calling home."""

import shutil

from tests.support import servers

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"]


def launch_chromium(playwright):
    chromium = shutil.which("chromium") or servers.unavailable("chromium is not installed")
    return playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)
