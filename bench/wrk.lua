-- With a count as its argument, sends X-Forwarded-For for that many clients in turn.
-- wrk calls into Lua for each request only if `request` is defined once `init` has run.
function init(args)
  local clients = tonumber(args[1])
  if clients == 0 then return end
  local requests, turn = {}, 0
  for i = 0, clients - 1 do
    -- 198.18.0.0/15 is set aside for benchmarks (RFC 2544).
    wrk.headers["X-Forwarded-For"] = string.format("198.18.%d.%d", math.floor(i / 256), i % 256)
    requests[i] = wrk.format()
  end
  request = function()
    turn = (turn + 1) % clients
    return requests[turn]
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests": %d, "bytes": %d, "us": %d, "p50": %d, "p99": %d, "max": %d, "errors": ' ..
    '{"connect": %d, "read": %d, "write": %d, "timeout": %d, "status": %d}}',
    summary.requests, summary.bytes, summary.duration,
    latency:percentile(50), latency:percentile(99), latency.max,
    errors.connect, errors.read, errors.write, errors.timeout, errors.status))
end
