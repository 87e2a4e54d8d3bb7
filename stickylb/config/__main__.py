"""Prints the JSON Schema that examples/lb.schema.json holds."""

import json

from stickylb.config.models import json_schema

print(json.dumps(json_schema(), indent=2))
