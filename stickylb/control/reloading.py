"""What a reload cannot change, and what it must read beside the file."""

from msgspec.structs import replace

from stickylb.settings import Listener, Settings


def keep_fixed(old: Settings, new: Settings) -> tuple[Settings, list[str]]:
    """`new` with the running values of the keys that need a restart, and the keys that differ."""
    renewed = {_kind(listener): listener for listener in new.listeners}
    listeners = tuple(renewed.get(_kind(listener), listener) for listener in old.listeners)
    keys = ["listen"] * (renewed.keys() != set(map(_kind, old.listeners)))

    admin = new.admin
    if _kind(old.admin.listen) != _kind(admin.listen):
        keys.append("admin.listen")
        admin = replace(admin, listen=old.admin.listen)

    cluster = new.cluster
    if old.cluster is None or cluster is None:
        keys += ["cluster"] * (cluster != old.cluster)
        cluster = old.cluster
    else:
        fixed = {k: getattr(old.cluster, k) for k in ("name", "node", "listen", "advertise")}
        keys += [f"cluster.{key}" for key, value in fixed.items() if getattr(cluster, key) != value]
        # A file for another port may have no secret, where the port that we keep needs one.
        secrets = cluster.secrets if cluster.listen == old.cluster.listen else old.cluster.secrets
        cluster = replace(cluster, secrets=secrets, **fixed)

    pools = dict(new.pools)
    for name in sorted(pools.keys() & old.pools.keys()):
        running, wanted = old.pools[name].sticky, pools[name].sticky
        if running.hold and wanted.hold and running.capacity != wanted.capacity:
            keys.append(f"sticky.capacity of pool {name}")
            pools[name] = replace(pools[name], sticky=replace(wanted, capacity=running.capacity))

    keys += [key for key in ("workers", "state_dir") if getattr(old, key) != getattr(new, key)]
    keys += ["log.format"] * (old.log.format != new.log.format)
    settings = replace(
        new,
        listeners=listeners,
        admin=admin,
        cluster=cluster,
        pools=pools,
        workers=old.workers,
        state_dir=old.state_dir,
        log=replace(new.log, format=old.log.format),
    )
    return settings, keys


def _kind(listener: Listener) -> tuple[str | int | bool, ...]:
    kind = bool(listener.certificates), listener.proxy_protocol, listener.redirect
    return listener.host, listener.port, *kind, listener.tcp is None
