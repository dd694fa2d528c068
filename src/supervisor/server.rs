//! Runs the control thread's loop, which turns signals and control requests into a reload, an upgrade or a drain. It never
//! touches a connection: the shards are sent commands.

use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR2};

use super::control::{self, ServedControlSocket};
use super::listeners::ListeningSockets;
use super::running::RunningServer;
use super::upgrade::{InheritedState, StartedSuccessor};
use super::upgrade_channel::{MoveReceivers, MoverHandle};
use crate::admin::control::protocol::{Done, Reply, Retry};
use crate::admin::control::server::{ControlRequest, Handler};
use crate::config::Source;
use crate::privsep::{Notice, Request};
use crate::shard::Command;
use crate::telemetry::catalog::UPGRADE_FAILURES;

const TICK: Duration = Duration::from_secs(1);
const DRAIN_TICK: Duration = Duration::from_millis(10);

/// Something that the control thread must act on: a signal, or a report from another thread.
pub enum Event {
    Reload,
    Upgrade,
    Stop,
    /// The successor of an upgrade serves, or has failed.
    Upgraded(Result<StartedSuccessor>),
    /// The process that has taken over was told to stop.
    SuccessorStops,
    ShardDied(usize),
    /// A request from the control socket, whose client waits for the reply.
    Control(ControlRequest, Sender<Reply>),
}

/// Where the process is between serving and exiting.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Serving,
    /// `/readyz` fails, but clients are accepted until this time, so that balancers notice first.
    DrainDelay(Instant),
    /// No client is accepted. Open connections may finish until the deadline, if there is one.
    Draining(Option<Instant>),
}

/// The control thread's state machine. It owns the running configuration, and decides when to exit.
pub struct Supervisor {
    running: RunningServer,
    events: Sender<Event>,
    inbox: Receiver<Event>,
    phase: Phase,
    is_stopping: bool,
    is_upgrading: bool,
    successor: Option<u32>,
    /// This is set while connections move to the successor.
    moving: Option<MoverHandle>,
    pub predecessors: Arc<MoveReceivers>,
    /// Signals that come in a burst, or during an upgrade, become one reload after it.
    has_pending_reload: bool,
    control: ServedControlSocket,
    awaiting_reload: Vec<Sender<Reply>>,
    awaiting_upgrade: Option<Sender<Reply>>,
    /// Requests wait here during an upgrade, because the new process would not know of their effect.
    deferred: Vec<(ControlRequest, Sender<Reply>)>,
}

impl Supervisor {
    pub fn new(running: RunningServer, events: Sender<Event>, inbox: Receiver<Event>) -> Self {
        running.reload_status.publish();
        UPGRADE_FAILURES.counter(&[]).increment(0);
        Self {
            moving: None,
            predecessors: MoveReceivers::new(running.status.clone(), running.shared.admission.clone(), running.limits),
            running,
            events,
            inbox,
            phase: Phase::Serving,
            is_stopping: false,
            is_upgrading: false,
            successor: None,
            has_pending_reload: false,
            control: ServedControlSocket::default(),
            awaiting_reload: Vec::new(),
            awaiting_upgrade: None,
            deferred: Vec::new(),
        }
    }

    pub fn quic_listeners(&self) -> Vec<SocketAddr> {
        let ListeningSockets { listeners, quic, .. } = &self.running.listening;
        listeners.iter().zip(quic).filter(|(_, udp)| udp.is_some()).filter_map(|(tcp, _)| tcp.bound()).collect()
    }

    pub fn run(mut self, source: &dyn Source) -> Result<()> {
        self.serve_control();
        let served = self.serve(source);
        self.abort();
        if let Some(moving) = self.moving.take() {
            moving.finish();
        }
        self.running.admin = None;
        self.running.listening.control = None;
        self.control.close(&self.running.privileged);
        // A client whose request came too late is answered, or sent on to the successor.
        while let Ok(event) = self.inbox.try_recv() {
            if let Event::Control(_, client) = event {
                let _ = client.send(self.refusal());
            }
        }
        crate::admin::accept::let_requests_finish();
        let _ = self.running.privileged.perform(Request::RemovePidfile);
        served
    }

    fn serve(&mut self, source: &dyn Source) -> Result<()> {
        let mut next_tick = Instant::now() + TICK;
        loop {
            let wait = if self.phase == Phase::Serving {
                next_tick.saturating_duration_since(Instant::now())
            } else {
                DRAIN_TICK
            };
            let events: Vec<Event> = self.inbox.recv_timeout(wait).into_iter().chain(self.inbox.try_iter()).collect();
            events.into_iter().try_for_each(|event| self.handle(event))?;
            let may_reload = self.phase == Phase::Serving && !self.is_upgrading;
            if may_reload && std::mem::take(&mut self.has_pending_reload) {
                self.reload(source);
            }
            let now = Instant::now();
            if now >= next_tick {
                self.running.tick();
                if may_reload {
                    self.running.reload_changed_files();
                    self.publish_last_reload();
                }
                next_tick = Instant::now() + TICK;
            }
            match self.phase {
                Phase::DrainDelay(until) if now >= until => self.drain(Some(self.running.config.timeouts.drain)),
                Phase::Draining(_) if self.open_connections() == 0 => return Ok(()),
                Phase::Draining(Some(deadline)) if now >= deadline => return Ok(()),
                _ => {}
            }
        }
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Reload | Event::Upgrade if self.phase != Phase::Serving => {
                log::warn!(
                    "process {} is draining and ignores this signal; the pidfile names the one that serves",
                    std::process::id()
                );
            }
            Event::Reload => self.has_pending_reload = true,
            Event::Upgrade if self.is_upgrading => log::warn!("an upgrade is under way already"),
            Event::Upgrade => self.start_upgrade().or_else(|error| self.handle(Event::Upgraded(Err(error))))?,
            Event::Upgraded(result) => {
                self.end_upgrade(result);
                for (request, client) in std::mem::take(&mut self.deferred) {
                    self.handle_request(request, client)?;
                }
            }
            Event::Control(request, client) => self.handle_request(request, client)?,
            Event::Stop if self.is_stopping => self.drain(Some(Duration::ZERO)),
            Event::Stop => self.stop(),
            Event::SuccessorStops if self.is_stopping => {}
            Event::SuccessorStops => self.drain(Some(self.running.config.timeouts.drain)),
            Event::ShardDied(index) => bail!("shard {index} has died; please report the message above"),
        }
        Ok(())
    }

    fn handle_request(&mut self, request: ControlRequest, client: Sender<Reply>) -> Result<()> {
        match request {
            _ if self.phase != Phase::Serving => drop(client.send(self.refusal())),
            ControlRequest::Upgrade if self.is_upgrading => {
                let _ = client.send(Reply::Error("an upgrade is under way already".into()));
            }
            request if self.is_upgrading => self.deferred.push((request, client)),
            ControlRequest::Reload => {
                self.has_pending_reload = true;
                self.awaiting_reload.push(client);
            }
            ControlRequest::Upgrade => {
                self.awaiting_upgrade = Some(client);
                self.handle(Event::Upgrade)?;
            }
            ControlRequest::SetDrained { backend, is_drained } => {
                let RunningServer { planner, config, .. } = &self.running;
                let _ = client.send(Reply::of(control::set_drained(&planner.registry, config, &backend, is_drained)));
            }
        }
        Ok(())
    }

    /// Returns the reply of a process that no longer takes requests.
    fn refusal(&self) -> Reply {
        match self.successor {
            Some(pid) => Reply::Retry(Retry { pid }),
            None => Reply::Error(format!("process {} is stopping", std::process::id())),
        }
    }

    fn serve_control(&mut self) {
        let events = self.events.clone();
        let submit = move |request, client| drop(events.send(Event::Control(request, client)));
        let RunningServer { listening, privileged, status, .. } = &self.running;
        self.control.serve(listening.control.as_ref(), privileged, Handler::new(status.clone(), submit));
    }

    fn reload(&mut self, source: &dyn Source) {
        // Earlier warnings are not about this reload.
        self.running.reload_status.take_warnings();
        self.running.reload(source);
        self.predecessors.limits.store(self.running.limits.into());
        self.publish_last_reload();
        self.serve_control();
        let warnings = self.running.reload_status.take_warnings();
        let reply = match self.running.reload_status.error() {
            Some(error) => Reply::Error(format!("cannot reload, so nothing has changed: {error}")),
            None => Reply::of(Ok(Done { message: "reloaded the configuration".into(), warnings })),
        };
        for client in self.awaiting_reload.drain(..) {
            let _ = client.send(reply.clone());
        }
    }

    fn publish_last_reload(&self) {
        self.running.status.last_reload.store(self.running.reload_status.last().map(Arc::new));
    }

    fn start_upgrade(&mut self) -> Result<()> {
        ensure!(std::process::id() != 1, "a container ends with its first process; replace the container instead");
        let RunningServer { privileged, listening, rotator, pipes, status, shared, shards, .. } = &self.running;
        let channel =
            UnixStream::from(privileged.descriptor(Request::StartSuccessor).context("cannot start the new process")?);
        let certificates = &status.in_force.load().certificates;
        let mut old_quic = shared.old_quic.running();
        if !self.quic_listeners().is_empty() {
            old_quic.push(super::old_quic::start_receiving(shared.quic_keys.tag, shards.clone())?);
        }
        let inherited = InheritedState {
            listening: listening.clone(),
            old_quic,
            ticket_keys: rotator.export_keys(),
            pipes: pipes.clone(),
            certificate_files: certificates.iter().map(|served| served.origin.display().to_string()).collect(),
            drained_backends: self.running.planner.registry.drained(),
        };
        let events = self.events.clone();
        std::thread::Builder::new()
            .name("upgrade".into())
            .spawn(move || drop(events.send(Event::Upgraded(inherited.send_to(channel)))))?;
        self.is_upgrading = true;
        Ok(())
    }

    fn end_upgrade(&mut self, result: Result<StartedSuccessor>) {
        self.is_upgrading = false;
        let privileged = &self.running.privileged;
        let reply = match result {
            Ok(StartedSuccessor { pid, channel, quic }) => {
                self.running.shards.iter().for_each(|shard| shard.tell(Command::LeaveQuic(quic.clone())));
                log::info!("process {pid} has taken over");
                if self.has_pending_reload {
                    let _ = privileged.perform(Request::SignalSuccessor(SIGHUP));
                }
                self.successor = Some(pid);
                self.running.admin = None;
                self.running.listening.control = None;
                self.control.close(privileged);
                if !self.is_stopping {
                    self.start_moving(channel);
                    self.drain(self.running.config.timeouts.upgrade_drain);
                }
                Reply::done(format!("process {pid} has taken over"))
            }
            Err(error) => {
                let _ = privileged.perform(Request::KillSuccessor);
                if !self.is_stopping {
                    // The successor may have written the pidfile before it failed.
                    let _ = privileged.perform(Request::WritePidfile);
                }
                log::error!("the upgrade failed, so this process carries on: {error:#}");
                UPGRADE_FAILURES.counter(&[]).increment(1);
                Reply::Error(format!("the upgrade failed, so process {} carries on: {error:#}", std::process::id()))
            }
        };
        if let Some(client) = self.awaiting_upgrade.take() {
            let _ = client.send(reply);
        }
    }

    fn start_moving(&mut self, channel: Option<UnixStream>) {
        let Some(channel) = channel else {
            return log::info!(
                "the new process is of a release that cannot take these connections, so they drain here"
            );
        };
        let events = self.events.clone();
        // A DNS answer could otherwise add a backend that the reports leave out.
        self.running.monitor.stop();
        let on_stop = move || drop(events.send(Event::SuccessorStops));
        match MoverHandle::start(channel, self.predecessors.stop(), self.running.status.clone(), on_stop) {
            Ok(moving) => self.moving = Some(moving),
            Err(error) => log::warn!("cannot move connections to the new process, so they drain here: {error}"),
        }
    }

    fn stop(&mut self) {
        self.is_stopping = true;
        self.running.status.is_ready.store(false, Ordering::Relaxed);
        let privileged = &self.running.privileged;
        let timeouts = self.running.config.timeouts;
        if self.successor.is_some() {
            return self.drain(Some(timeouts.drain));
        }
        if self.is_upgrading {
            let _ = privileged.perform(Request::SignalSuccessor(SIGTERM));
        }
        let _ = privileged.perform(Request::Notify(Notice::Stopping));
        self.phase = Phase::DrainDelay(Instant::now() + timeouts.drain_delay);
    }

    fn drain(&mut self, timeout: Option<Duration>) {
        if self.is_stopping {
            self.predecessors.stop_all();
        } else {
            self.predecessors.stop();
        }
        self.running.monitor.stop();
        self.running.stapler.watch(self.running.config.ocsp, Vec::new());
        for client in std::mem::take(&mut self.awaiting_reload) {
            let _ = client.send(self.refusal());
        }
        self.running.planner.acme().watch(None);
        if !matches!(self.phase, Phase::Draining(_)) {
            self.running.listening = ListeningSockets::default();
            self.running.listen(&[]);
            for shard in &self.running.shards {
                shard.tell(Command::Drain);
            }
            log::info!(
                "process {} has stopped accepting, and waits for {} connections",
                std::process::id(),
                self.open_connections()
            );
        }
        self.phase = Phase::Draining(timeout.and_then(|timeout| Instant::now().checked_add(timeout)));
    }

    /// Resets what is left, so that no peer takes a cut-off stream for a whole one.
    fn abort(&self) {
        if self.open_connections() > 0 {
            log::warn!("resetting the {} connections that are still open", self.open_connections());
        }
        let deadline = Instant::now() + Duration::from_millis(500);
        while self.open_connections() > 0 && Instant::now() < deadline {
            for shard in &self.running.shards {
                shard.tell(Command::Abort);
            }
            std::thread::sleep(DRAIN_TICK);
        }
    }

    fn open_connections(&self) -> usize {
        self.running.shared.admission.open()
    }
}

pub fn forward_signals(events: Sender<Event>) -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGUSR2, SIGTERM, SIGINT])?;
    let forward = move || {
        let mut stops = 0;
        for signal in signals.forever() {
            let _ = events.send(match signal {
                SIGHUP => Event::Reload,
                SIGUSR2 => Event::Upgrade,
                _ => Event::Stop,
            });
            stops += usize::from(matches!(signal, SIGTERM | SIGINT));
            if stops == 2 {
                // The control thread normally exits first, but it may be waiting for a disk, DNS or a token.
                std::thread::sleep(Duration::from_secs(1));
                std::process::exit(0);
            }
        }
    };
    std::thread::Builder::new()
        .name("signals".into())
        .spawn(forward)
        .map(drop)
        .map_err(|error| anyhow!("cannot start a thread: {error}"))
}
