"""Every use of another library's private or undocumented parts, with one module for each library.

`tests/internals` checks each assumption against the installed version, and fails if a private name is used anywhere
else. This package imports nothing by itself, so a process loads only the libraries that it needs.
"""
