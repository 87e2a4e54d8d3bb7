"""What a change to a pool would move, before it is made."""

from stickylb.routing import layout
from stickylb.routing.router import Router
from stickylb.routing.view import Standing, View
from stickylb.settings import Pool


def as_written(pool: Pool) -> View:
    """A file's pool, with every backend up and no `dns` entry looked up."""
    return View(pool.ring, pool.sticky, {each.name: Standing(each) for each in pool.backends})


def router(pool: str, view: View) -> Router:
    return Router(pool, view, layout.build(layout.footprints(view.on_ring, view.ring)))
