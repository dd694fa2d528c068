//! Starts a backend and a server, warms them up, takes samples, and stops both. Only one trial may take a sample at a time.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use tempfile::TempDir;

use super::backend::Backend;
use super::cpus::{self, Layout, Policy};
use super::fixtures::{self, Fixtures};
use super::host::{self, HostInfo};
use super::host_load::CpuTimes;
use super::measurement::{MIB, Measurement};
use super::metric::Metric;
use super::process::{Server, Usage};
use super::sample::Sample;
use super::servers::{Program, ServerKind};
use super::settings::{Method, Placement, Settings, Workload};
use super::setup::Setup;
use crate::lab::load::ramp::{self, Ramp};
use crate::lab::load::{self, Failure, Pace, Plan, RunControl, Size};

const BULK_SIZE: Size = Size(16 << 20);
const STARTUP_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Trial<'a> {
    settings: &'a Settings,
    host: &'a HostInfo,
    control: &'a RunControl,
    layout: Layout,
    plan: Plan,
    server: Server,
    _backend: Backend,
    _scratch: TempDir,
    started: Instant,
    /// Every sample begins with what the warm-up has found.
    warm_up: Sample,
}

impl<'a> Trial<'a> {
    /// This changes the thread's CPUs and scheduling policy, and the server ends with the thread.
    pub fn start(
        kind: ServerKind,
        program: &Program,
        settings: &'a Settings,
        host: &'a HostInfo,
        fixtures: &mut Fixtures,
        control: &'a RunControl,
    ) -> anyhow::Result<Self> {
        ensure!(program.is_unchanged(), "{} has changed since this run began: run it again", program.path.display());
        let count = settings.certificates.get();
        let certificates = fixtures.certificates(settings.key, count).context("cannot make the certificates")?;
        let sizes = [settings.size].into_iter().chain((settings.bulk > 0).then_some(BULK_SIZE));
        let mut root = None;
        for size in sizes.filter(|_| settings.target == Workload::Files) {
            root = Some(fixtures.root_with(size).context("cannot make the files to serve")?);
        }
        if settings.placement == Placement::Shared {
            cpus::set_policy(Policy::Batch)?;
        }
        let layout = Layout::new(settings, &host.cpus);
        cpus::move_to(&layout.load)?;
        let yields = settings.bulk > 0 && settings.placement == Placement::Split;
        let backend = Backend::start(layout.load.len(), yields).context("cannot start the backend")?;
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let plan = plan(kind, settings, address, layout.load.len())?;
        let folder = tempfile::tempdir_in(fixtures.folder()).context("cannot create a temporary folder")?;
        let scratch = folder.path();
        let descriptors = host.descriptor_limit;
        let setup = Setup { settings, address, backend: backend.address, root, certificates, scratch, descriptors };
        let command = setup.command(kind, program)?;

        cpus::move_to(&layout.server)?;
        let started = Instant::now();
        let server = Server::start(command, &scratch.join("server.log"))?;
        cpus::move_to(&layout.load)?;
        let warm_up = Sample::default();
        let trial = Self {
            settings,
            host,
            control,
            layout,
            plan,
            server,
            _backend: backend,
            _scratch: folder,
            started,
            warm_up,
        };
        Ok(Self { warm_up: trial.warm_up()?, ..trial })
    }

    fn warm_up(&self) -> anyhow::Result<Sample> {
        let settings = self.settings;
        let mut sample = Sample::default();
        sample.metrics.insert(Metric::StartupMs, self.wait_for_first_reply()?.as_secs_f64() * 1e3);
        self.server.confine(&self.layout.server);
        let clients = settings.clients().min(load::CLOSED_CLIENTS);
        // One full handshake shows what the server chooses, however short the warm-up is.
        let first =
            load::run(&self.plan, Pace::Open { rate: 1.0, clients: 1 }, Duration::from_millis(1), self.control)?;
        sample.negotiated = first.negotiated;
        sample.protocol = first.protocol;
        load::run(&self.plan, Pace::Closed { clients }, settings.warmup.0, self.control)?;
        self.server.confine(&self.layout.server);
        Ok(sample)
    }

    pub fn measure(&self) -> anyhow::Result<Sample> {
        let (settings, mut sample) = (self.settings, self.warm_up.clone());
        cpus::move_to(&self.layout.load)?;
        let cpu_times = || CpuTimes::read(&self.host.cpus, self.server.usage().seconds);
        let times_before = cpu_times();
        let memory_before = self.server.memory_bytes(self.host.memory_measure)?;
        let idle = load::hold(&self.plan, settings.hold, false, self.control)?;
        let stalled = load::hold(&self.plan, settings.stall, true, self.control)?;
        let outcome = self.apply_load(&mut sample);
        ensure!(!self.server.has_ended(), "it ended under load: {}", self.server.log_tail());
        outcome?;
        if let Some(percent) = cpu_times().other_percent_since(&times_before) {
            sample.metrics.insert(Metric::OtherLoadPercent, percent);
        }
        let memory = self.server.memory_bytes(self.host.memory_measure)?;
        let closed = idle.closed() + stalled.closed();
        ensure!(closed == 0, "it closed {closed} of the {} held connections", settings.held());

        sample.metrics.insert(Metric::MemoryMib, memory / MIB);
        if settings.method == Method::Memory {
            sample.metrics.insert(Metric::BytesPerConnection, (memory - memory_before) / settings.held() as f64);
        } else if settings.placement == Placement::Split && self.layout.load == self.layout.server {
            sample.notes.push("no CPU was left for the clients and the backend, so they shared the server's".into());
        }
        Ok(sample)
    }

    fn wait_for_first_reply(&self) -> anyhow::Result<Duration> {
        let mut failing_since = None;
        while let Err(error) = load::try_once(&self.plan, self.control) {
            ensure!(!self.server.has_ended(), "it did not start: {}", self.server.log_tail());
            let is_answering = !error.downcast_ref().is_some_and(Failure::is_unanswered);
            let waited = if is_answering { *failing_since.get_or_insert_with(Instant::now) } else { self.started };
            let timeout = if is_answering { self.plan.timeout } else { STARTUP_TIMEOUT };
            ensure!(waited.elapsed() < timeout, "no request succeeds: {error} ({})", self.server.log_tail());
            thread::sleep(Duration::from_millis(2).max(self.started.elapsed() / 50));
        }
        Ok(self.started.elapsed())
    }

    fn apply_load(&self, sample: &mut Sample) -> anyhow::Result<()> {
        let duration = self.settings.duration.0;
        let clients = self.settings.clients();
        let measurement = match self.settings.method {
            Method::Closed => self.measure_load(Pace::Closed { clients })?,
            Method::Open => {
                let of_capacity = |load| Ok(load * ramp::estimate(&self.plan, duration / 2, self.control)?);
                let rate = self.settings.load.map_or(anyhow::Ok(self.settings.rate.unwrap_or(1.0)), of_capacity)?;
                self.measure_load(Pace::Open { rate, clients })?
            }
            Method::Ramp => self.find_capacity(sample)?,
            Method::Memory => {
                let start = Instant::now();
                while start.elapsed() < duration && !self.control.is_stopped() {
                    thread::sleep(Duration::from_millis(20));
                }
                return Ok(());
            }
        };
        let failure = measurement.summary.most_common_failure().unwrap_or("interrupted");
        ensure!(measurement.summary.completed > 0, "no request succeeded: {failure}");
        measurement.record(sample, self.settings);
        Ok(())
    }

    /// Returns the step that is the server's capacity.
    fn find_capacity(&self, sample: &mut Sample) -> anyhow::Result<Measurement> {
        let ramp = Ramp { step: self.settings.duration.0, clients: self.settings.clients(), refinements: 1 };
        let mut measurements = Vec::new();
        sample.steps = ramp.find_capacity(&self.plan, self.control, |pace| {
            measurements.push(self.measure_load(pace)?);
            Ok(measurements[measurements.len() - 1].summary.clone())
        })?;
        let capacity = ramp::capacity(&sample.steps).and_then(|summary| {
            let measurement = measurements.into_iter().find(|measurement| measurement.summary.rate == summary.rate)?;
            Some(Measurement { summary, ..measurement })
        });
        capacity.context("no rate had a mean response under 100 ms and under 0.1% lost")
    }

    fn measure_load(&self, pace: Pace) -> anyhow::Result<Measurement> {
        let duration = self.settings.duration.0;
        let control = self.control;
        let downloads = self.settings.bulk;
        let bulk_plan = Plan {
            size: Some(BULK_SIZE),
            upload: Size(0),
            streams: 1,
            keep_alive: true,
            timeout: STARTUP_TIMEOUT,
            read_rate: self.settings.bulk_rate,
            threads: if self.settings.bulk_rate.is_some() { 1 } else { self.plan.threads },
            ..self.plan.clone()
        };
        let offloaded_before = host::kernel_tls_connections().unwrap_or(0);
        let opened = match pace {
            Pace::Closed { clients } if self.plan.keep_alive => clients,
            Pace::Open { clients, .. } if self.plan.keep_alive => clients.min(load::CLOSED_CLIENTS),
            _ => 0,
        };
        let opened = opened.div_ceil(self.plan.streams);
        let ready = load::connect(&self.plan, opened, control)?;
        let before = self.server.usage();
        let (summary, bulk) = thread::scope(|scope| {
            let download = || {
                // The downloads run at idle priority, so that they do not delay paced requests on the clients' CPUs.
                if matches!(pace, Pace::Open { .. }) && self.settings.placement == Placement::Split {
                    cpus::set_policy(Policy::Idle)?;
                }
                anyhow::Ok(load::run(&bulk_plan, Pace::Closed { clients: downloads }, duration, control)?)
            };
            let bulk = (downloads > 0).then(|| scope.spawn(download));
            (load::run_on(ready, &self.plan, pace, duration, control), bulk.map(|thread| thread.join()))
        });
        let after = self.server.usage();
        let bulk =
            bulk.transpose().map_err(|_| anyhow!("the bulk transfer panicked"))?.transpose()?.unwrap_or_default();
        ensure!(bulk.failed == 0, "a bulk transfer failed: {}", bulk.most_common_failure().unwrap_or_default());
        let summary = summary?;
        let connections = (summary.connections + bulk.connections + opened as u64) as f64;
        Ok(Measurement {
            summary,
            bulk,
            cpu_seconds: after.seconds - before.seconds,
            shard_percent: busiest_threads(&before, &after, self.settings.shards.get()),
            ktls_percent: host::kernel_tls_connections()
                .map(|now| 100.0 * (now - offloaded_before) as f64 / connections),
        })
    }
}

fn plan(kind: ServerKind, settings: &Settings, address: SocketAddr, threads: usize) -> anyhow::Result<Plan> {
    let name = fixtures::site_name(settings.certificates.get() / 2);
    Ok(Plan {
        address,
        url: format!("https://{name}/{{size}}").parse()?,
        tls: (kind != ServerKind::Plain).then(|| settings.offer(&name)).transpose()?,
        per_session: settings.per_session.get(),
        sessions: Default::default(),
        resume: settings.resume,
        keep_alive: settings.keep_alive,
        http: settings.http,
        streams: settings.streams.get(),
        upload: settings.upload,
        size: Some(settings.size),
        timeout: settings.timeout.0,
        read_rate: None,
        threads,
        sources: Vec::new(),
    })
}

fn busiest_threads(before: &Usage, after: &Usage, count: usize) -> Vec<f64> {
    let spent = |(thread, ticks): (_, &u64)| ticks.saturating_sub(*before.ticks_by_thread.get(thread).unwrap_or(&0));
    let mut ticks: Vec<u64> = after.ticks_by_thread.iter().map(spent).collect();
    ticks.sort_by(|a, b| b.cmp(a));
    let total: u64 = ticks.iter().sum();
    ticks.iter().take(count).filter(|_| total > 0).map(|ticks| 100.0 * *ticks as f64 / total as f64).collect()
}
