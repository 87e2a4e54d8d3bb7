"""HTTP/1 framing, with no I/O: where a message ends, and what its head says (RFC 9112).

A message that both HAProxy and nginx pass on is accepted, unless two parsers could disagree on
where it ends.
"""
