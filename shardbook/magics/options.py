"""Each magic's options, and what they take."""

_CELL = {
    "--mesh": "EXPR",
    "--name": "NAME",
    "--quiet": "",
    "--plan": "",
    "--target": "v5e:16x16",
    "--ignore": "CODE…",
    "--allow-divergent": "",
    "--no-trials": "",
}
OPTIONS = {
    "%mesh": {"--explicit": "", "--platform": "cpu"},
    "%%shard_jit": {**_CELL, "--check": "", "--search": ""},
    "%%shard_map": {**_CELL, "--manual": "AXIS…", "--no-check-vma": ""},
}
