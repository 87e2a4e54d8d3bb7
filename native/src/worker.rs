//! The process: it takes control's messages until it is told to end.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use tokio::runtime::{Builder, LocalOptions};
use tokio::task::spawn_local;

use crate::holds::HoldReader;
use crate::ipc::counters::Rows;
use crate::ipc::memory::{self, Changing};
use crate::ipc::messages::{CONTRACT, ToControl, ToWorker};
use crate::ipc::{channel, snapshot::Snapshot};
use crate::logs::{self, Level};
use crate::proxy::{ControlLink, Memories, Server};
use crate::routing::ring::Ring;
use crate::{RELEASE, alarms, dialling, shortages, system};

/// How many tasks are polled between two checks for new events. Each check breaks up a run of
/// writes.
const POLLS_IN_A_TURN: u32 = 255;

pub fn run(seat: usize, [stream, side, counters]: [u16; 3]) -> io::Result<Infallible> {
    system::ignore_signals_for_control();
    // Control may have started this program from a descriptor, whose number would then be the
    // process's name.
    rustix::thread::set_name(c"stickylb-native")?;
    let (stream, side) = (system::inherit(stream)?, system::inherit(side)?);
    let rows = Rows::map(system::inherit(counters)?, seat)?;
    let mut seed = [0; 8];
    aws_lc_rs::rand::fill(&mut seed).map_err(|_| io::Error::other("there is no randomness"))?;
    fastrand::seed(u64::from_ne_bytes(seed));

    system::ask_for_short_turns();
    // A panic ends only its own task, and what that task had counted is given back as it unwinds.
    std::panic::set_hook(Box::new(|panic| {
        let message = "closing a connection on an internal error";
        logs::log(Level::Error, message).text("traceback", panic.to_string());
    }));
    let mut runtime = Builder::new_current_thread();
    let runtime =
        runtime.event_interval(POLLS_IN_A_TURN).enable_all().build_local(LocalOptions::default())?;
    runtime.block_on(async {
        let (receiver, sender) = channel::open(dialling::adopt(stream)?, side);
        let control = &*Box::leak(Box::new(ControlLink::new(sender)));
        let server = Server::new(rows, control)?;
        control.channel.send(&ToControl::Hello {
            contract: CONTRACT,
            engine: "native",
            release: RELEASE,
        });
        spawn_local(control.channel.write_for_ever());
        let worker = Worker { control, server, memories: Memories::default() };
        let ended = spawn_local(worker.listen(receiver)).await;
        logs::flush();
        ended.map_err(io::Error::other)??;
        std::process::exit(0) // control is gone, so no further snapshot will come
    })
}

struct Worker {
    control: &'static ControlLink,
    server: &'static Server,
    memories: Memories,
}

impl Worker {
    async fn listen(mut self, mut receiver: channel::Receiver) -> io::Result<()> {
        while let Some((message, descriptors)) = receiver.receive().await? {
            self.take(message, descriptors);
        }
        Ok(())
    }

    fn take(&mut self, message: ToWorker, mut descriptors: Vec<OwnedFd>) {
        let (control, server) = (self.control, self.server);
        match message {
            ToWorker::Snapshot(snapshot) => {
                let serial = snapshot.serial;
                let done =
                    self.apply(*snapshot, descriptors).map_err(|x| shortages::note(&x)).is_ok();
                control.channel.send(&ToControl::Applied { serial, done });
            }
            ToWorker::RelayOpened { ticket, shortage } => {
                control.relay_opened(ticket, descriptors.pop(), shortage);
            }
            ToWorker::ServeRelay { pool, backend } => match descriptors.pop() {
                Some(peer) => server.serve_relay(&pool, &backend, peer),
                None => shortages::note_lost_descriptors(),
            },
            ToWorker::Waited { ticket, by_all } => control.waited(ticket, by_all),
            ToWorker::Pause => control.pause(),
            ToWorker::Resume => control.resume(),
            ToWorker::Retire => self.exit_after(server.retire()),
            ToWorker::Stop { at_once: false } => self.exit_after(server.stop()),
            ToWorker::Stop { at_once: true } => self.exit_after(server.cut()),
            ToWorker::Unknown => {}
        }
    }

    /// Applies a snapshot. Nothing changes if some of its descriptors were lost for lack of room.
    fn apply(&mut self, snapshot: Snapshot, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        if descriptors.len() < snapshot.descriptors.len() {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        let mut given: HashMap<_, _> =
            snapshot.descriptors.iter().copied().zip(descriptors).collect();
        let (pools, had) = (snapshot.pools.values(), &self.memories);
        let rings =
            kept_or_mapped(pools.clone().filter_map(|pool| pool.ring), &had.rings, &given, |x| {
                Ring::new(memory::map_constant(x)?)
            })?;
        let tables =
            kept_or_mapped(pools.filter_map(|pool| pool.table), &had.tables, &given, |x| {
                Changing::map(x).map(HoldReader::new)
            })?;
        given.retain(|number, _| snapshot.sockets.contains_key(number));
        let sockets = given.into_iter().map(|(number, socket)| {
            let socket = std::net::TcpListener::from(socket);
            socket.set_nonblocking(true)?;
            Ok((number, tokio::net::TcpListener::from_std(socket)?))
        });
        let sockets = sockets.collect::<io::Result<_>>()?;
        self.memories = Memories { rings, tables };
        self.server.apply(snapshot, &self.memories, sockets);
        Ok(())
    }

    fn exit_after(&self, ending: impl Future<Output = ()> + 'static) {
        let control = self.control;
        spawn_local(async move {
            ending.await;
            control.flush();
            let _ = tokio::time::timeout(alarms::duration(30.0), control.channel.flush()).await;
            logs::flush();
            std::process::exit(0);
        });
    }
}

fn kept_or_mapped<T>(
    needed: impl Iterator<Item = u64>,
    had: &HashMap<u64, Rc<T>>,
    given: &HashMap<u64, OwnedFd>,
    map: impl Fn(&OwnedFd) -> io::Result<T>,
) -> io::Result<HashMap<u64, Rc<T>>> {
    let find = |number| match (had.get(&number), given.get(&number)) {
        (Some(kept), _) => Ok((number, kept.clone())),
        (_, Some(descriptor)) => Ok((number, Rc::new(map(descriptor)?))),
        _ => Err(io::Error::other("the snapshot names a descriptor that it lacks")),
    };
    needed.map(find).collect()
}
