"""One client that asks every 5 ms for so many seconds, and prints how long each answer took."""

import http.client
import json
import sys
import time


def main(address: str, path: str, seconds: str) -> None:
    connection, end, waits = (
        http.client.HTTPConnection(address),
        time.monotonic() + float(seconds),
        [],
    )
    while (start := time.monotonic()) < end:
        connection.request("GET", path)
        response = connection.getresponse()
        response.read()
        if response.status != 200:
            sys.exit(f"status {response.status}")
        waits.append(time.monotonic() - start)
        time.sleep(0.005)
    print(json.dumps(waits))


if __name__ == "__main__":
    main(*sys.argv[1:])
