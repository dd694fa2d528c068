//! Starts the server. The order matters: forks come before threads and keys, and all that needs root comes before
//! privileges are dropped.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use anyhow::{Context, Result, anyhow};
use rustix::process::Resource;
use signal_hook::consts::{SIGHUP, SIGUSR2, SIGXFSZ};

use super::ktls_policy;
use super::listeners::ListeningSockets;
use super::logs::Logs;
use super::plan::{PlanReason, Planner};
use super::running::{PreparedConfig, RunningServer};
use super::server::{Event, Supervisor};
use super::upgrade::{InheritedState, UpgradeChannel};
use crate::admin::doctor;
use crate::admin::scrape::Status;
use crate::config::watch::{Pipes, Recorder};
use crate::config::{Config, KtlsMode, Loaded, Source};
use crate::pki::acme::Storage;
use crate::pki::ocsp::Stapler;
use crate::privsep::identity::Identity;
use crate::privsep::{PrivilegedClient, Request};
use crate::runtime::ring;
use crate::runtime::workers::{Size, Workers};
use crate::service::context::ProcessContext;
use crate::shard::Shard;
use crate::sys::daemon::Daemon;
use crate::sys::disk::LocalDisk;
use crate::sys::process;
use crate::telemetry::catalog::KTLS_AVAILABLE;
use crate::telemetry::log as logging;
use crate::tls::tickets::Rotator;
use crate::transport::ktls::KtlsSupport;
use crate::transport::quic::old_processes::{OldProcess, OldProcesses};
use crate::transport::quic::settings::ProcessKeys;

/// Receives the listeners' bound addresses once the server is ready.
type OnReady<'a> = &'a dyn Fn(&[SocketAddr]) -> Result<()>;

pub fn start(source: &dyn Source, on_ready: OnReady<'_>) -> Result<Supervisor> {
    // SIGXFSZ would end the process when a log reaches the limit on file size.
    process::ignore_signals(&[SIGHUP, SIGUSR2, SIGXFSZ]);
    logging::init();
    process::forbid_core_dumps().context("cannot switch core dumps off")?;
    process::raise_limit(Resource::Memlock);
    process::raise_limit(Resource::Nofile);
    let Some(predecessor) = UpgradeChannel::find()? else {
        return start_with(
            InheritedState { listening: ListeningSockets::activated()?, ..InheritedState::default() },
            None,
            source,
            on_ready,
        );
    };
    let started =
        predecessor.inherited().and_then(|(inherited, pipes)| start_with(inherited, Some(pipes), source, on_ready));
    let channel = predecessor.report(started.as_ref().map(Supervisor::quic_listeners));
    started.inspect(|supervisor| supervisor.predecessors.listen_to(channel))
}

/// Only a successor has `config_pipes`.
fn start_with(
    inherited: InheritedState,
    config_pipes: Option<Pipes>,
    source: &dyn Source,
    on_ready: OnReady<'_>,
) -> Result<Supervisor> {
    let is_first = config_pipes.is_none();
    let disk = Recorder::new(&LocalDisk, config_pipes.unwrap_or_default());
    let Loaded { config, warnings, faults } = source.load(&disk)?;
    disk.take_watch();
    let identity = Identity::look_up(&config)?;
    let daemon = (config.daemon && is_first).then(Daemon::detach).transpose().context("cannot detach")?;
    let privileged = match identity.drops_privileges() {
        true => PrivilegedClient::with_helper(&config, source, &disk.pipes(), daemon.as_ref())?,
        false => PrivilegedClient::direct(&config, &disk.pipes()),
    };
    disk.adopt(inherited.pipes);
    let logs = Logs::open(&config.log, &privileged)?;
    logs.install();
    logging::start_writer()?;
    for warning in warnings.iter().chain(&faults) {
        log::warn!("{warning}");
    }
    ring::probe().map_err(|error| anyhow!("{}", doctor::io_uring_hint(&error)))?;

    let (events, inbox) = mpsc::channel();
    let count = config.shards.map_or_else(|| std::thread::available_parallelism().map(usize::from), Ok)?;
    let mut planner = Planner::new(count);
    planner.registry.inherit_drained(inherited.drained_backends);
    planner.allow_acme_storage(false);
    let mut plan = planner.plan(&config, &disk, PlanReason::StartOrReload)?;
    plan.must_still_serve(&inherited.certificate_files, &config)?;
    let shared = shared(&config, count, inherited.old_quic)?;
    let shards = start_shards(count, config.shards.is_none(), &shared, &events)?;
    let status = Arc::new(Status::new(
        planner.store.clone(),
        planner.registry.clone(),
        shared.admission.clone(),
        shards.clone(),
    ));
    if is_first {
        status.has_counters.get_or_init(|| ());
    }
    super::server::forward_signals(events.clone())?;
    let listening = inherited.listening.for_config(&config, count, &privileged)?;
    drop(inherited.listening);
    let addresses: Vec<SocketAddr> = listening.listeners.iter().filter_map(|set| set.bound()).collect();
    on_ready(&addresses)?;
    if let Some(acme) = &config.acme {
        let (user, group) = identity.ids();
        // The other sites are served even so, and each attempt to order reports the storage again.
        if let Err(error) = Storage::prepare(&config.outside_chroot(&acme.storage), user, group) {
            log::warn!("ACME: {error:#}");
        }
    }
    identity.apply()?;
    planner.allow_acme_storage(true);
    if config.acme.is_some() {
        // The stored certificates must be in the first plan that serves, and root must not read them.
        let warnings = std::mem::take(&mut plan.warnings);
        plan = planner.plan(&config, &Recorder::for_reload(&privileged, &disk.pipes()), PlanReason::StartOrReload)?;
        let earlier: Vec<_> = warnings.into_iter().filter(|warning| !plan.warnings.contains(warning)).collect();
        plan.warnings.extend(earlier);
    }
    privileged.perform(Request::WritePidfile)?;

    let mut running = RunningServer {
        config: config.clone(),
        privileged,
        planner,
        shared,
        shards,
        status,
        rotator: Rotator::inherit(inherited.ticket_keys),
        stapler: Stapler::start()?,
        pipes: disk.pipes(),
        watch: disk.take_watch(),
        logs,
        listening: ListeningSockets::default(),
        admin: None,
        monitor: Default::default(),
        reload_status: Default::default(),
        trust_deadline: None,
        has_lost_helper: false,
        limits: Default::default(),
    };
    running.check_helper();
    running.commit(PreparedConfig { config, plan, listening });
    let addresses: Vec<String> = addresses.iter().map(SocketAddr::to_string).collect();
    log::info!(
        "ringbolt {} serves {} (pid {}, shards: {count})",
        env!("CARGO_PKG_VERSION"),
        addresses.join(", "),
        std::process::id()
    );
    daemon.map_or(Ok(()), Daemon::report_ready).context("cannot detach")?;
    Ok(Supervisor::new(running, events, inbox))
}

fn shared(config: &Config, shards: usize, old_quic: Vec<OldProcess>) -> Result<Arc<ProcessContext>> {
    let kernel = match config.ktls.mode {
        KtlsMode::Off => KtlsSupport {
            lack: Some("it was off at start; upgrade or restart to switch it on".into()),
            ..KtlsSupport::default()
        },
        _ => KtlsSupport::probe(),
    };
    log::info!("{}", ktls_policy::describe(&config.ktls, &kernel)?);
    KTLS_AVAILABLE.gauge(&[]).set(u8::from(kernel.lack.is_none()));
    let threads_per_class = (2 * shards).clamp(2, 32);
    // Two threads are left when a root hangs in both of its classes.
    let disk = Workers::start(
        "disk",
        Size { threads: 2 * threads_per_class + 2, threads_per_class, waiting_per_class: 1 << 20 },
    )?;
    let signing =
        Workers::start("signing", Size { threads: 2 * threads_per_class, threads_per_class, waiting_per_class: 1024 })?;
    // Guessing passwords can then take at most half as many CPUs as there are shards.
    let hashing =
        Workers::start("hashing", Size { threads: shards.div_ceil(2), threads_per_class: 1, waiting_per_class: 256 })?;
    let (quic_keys, old_quic) = (ProcessKeys::generate()?, OldProcesses::new(old_quic));
    Ok(Arc::new(ProcessContext { admission: Arc::default(), kernel, disk, signing, hashing, quic_keys, old_quic }))
}

fn start_shards(
    count: usize,
    is_automatic: bool,
    shared: &Arc<ProcessContext>,
    events: &Sender<Event>,
) -> Result<Vec<Shard>> {
    let mut cpus = process::allowed_cpus()?;
    // Under a CPU quota, every container on a node would otherwise pin itself to the same first few.
    if is_automatic && count < cpus.len() {
        let present = cpus.iter().position(|&cpu| cpu == rustix::thread::sched_getcpu());
        cpus.rotate_left(present.unwrap_or(0));
    }
    let start = |index: usize| {
        let events = events.clone();
        crate::shard::start(index, cpus[index % cpus.len()], shared.clone(), move || {
            drop(events.send(Event::ShardDied(index)))
        })
    };
    let shards = (0..count).map(start).collect::<Result<Vec<_>>>()?;
    crate::shard::introduce(&shards);
    Ok(shards)
}
