"""What must stay out of the files that we write."""

import re

HIDDEN = "HIDDEN"
_SECRET = re.compile(
    r"(.*_)?((?<!PAD_)(?<![BE]OS_)TOKEN|SECRET|PASS|PASSPHRASE|(API|ACCESS|PRIVATE|SECRET)_?KEY(_ID)?|CREDENTIALS|AUTH)"
    r"|.*PASSW(OR)?D",
    re.IGNORECASE,
)
_LOGIN = re.compile(r"(?<=://)[^/\n]*@")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET.fullmatch(name))


def without_login(text: str) -> str:
    """Of the addresses in it."""
    return _LOGIN.sub("", text)
