//! Holds the configuration in force, and replaces it in two steps: loading, which may fail, and the commit, which cannot.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

use super::ktls_policy;
use super::listeners::Ports;
use super::logs::Logs;
use super::plan::{Plan, PlanReason, Planner};
use super::reload_status::ReloadStatus;
use crate::admin::http::Admin;
use crate::admin::scrape::{InForce, RoutePool, Status};
use crate::admin::snapshot::Layout;
use crate::admission::Limits;
use crate::config::watch::{Pipes, Recorder, Watch};
use crate::config::{Config, Listener, Loaded, Source};
use crate::pki::ocsp::Stapler;
use crate::privsep::{Notice, PrivilegedClient, Request};
use crate::routing::frontend::Frontend;
use crate::service::context::ProcessContext;
use crate::shard::{Command, ListenerSpec, Shard};
use crate::sys::clock::unix_seconds;
use crate::telemetry::catalog::*;
use crate::tls::tickets::Rotator;
use crate::upstream::monitor::Monitor;

/// The configuration in force, with the shards, sockets and background work that carry it out.
pub struct RunningServer {
    pub config: Config,
    pub privileged: PrivilegedClient,
    pub planner: Planner,
    pub shared: Arc<ProcessContext>,
    pub shards: Vec<Shard>,
    pub status: Arc<Status>,
    pub rotator: Rotator,
    pub stapler: Stapler,
    pub pipes: Pipes,
    pub watch: Watch,
    pub logs: Logs,
    pub ports: Ports,
    pub admin: Option<Admin>,
    pub monitor: Monitor,
    pub reload_status: ReloadStatus,
    /// When the next CA or CRL expires.
    pub trust_deadline: Option<SystemTime>,
    pub has_lost_helper: bool,
    pub limits: Limits,
}

/// A configuration that has been loaded and bound, so that committing it cannot fail.
pub struct PreparedConfig {
    pub config: Config,
    pub plan: Plan,
    pub ports: Ports,
}

impl RunningServer {
    pub fn reload(&mut self, source: &dyn Source) {
        let _ = self.privileged.perform(Request::Notify(Notice::Reloading));
        let result = self.try_reload(source);
        self.reload_status.report_reload(result);
        let _ = self.privileged.perform(Request::Notify(Notice::Ready));
    }

    fn try_reload(&mut self, source: &dyn Source) -> Result<()> {
        self.privileged.perform(Request::RereadConfig)?;
        let disk = Recorder::for_reload(&self.privileged, &self.pipes);
        let Loaded { mut config, warnings, faults } = source.load(&disk)?;
        disk.take_watch();
        disk.prefetch(&self.watch);
        let fixed = restore_fixed_settings(&self.config, &mut config);
        let policy = ktls_policy::describe(&config.ktls, &self.shared.kernel)?;
        let plan = self.planner.plan(&config, &disk, PlanReason::StartOrReload)?;
        let logs = Logs::open(&config.log, &self.privileged)?;
        let ports = self.ports.for_config(&config, self.shards.len(), &self.privileged)?;

        self.watch = disk.take_watch();
        self.logs = logs;
        self.logs.install();
        for warning in warnings.iter().chain(&faults) {
            self.reload_status.warn(warning);
        }
        if !fixed.is_empty() {
            self.reload_status
                .warn(&format!("a reload cannot change {}: upgrade (USR2) or restart for that", fixed.join(", ")));
        }
        if config.ktls != self.config.ktls {
            log::info!("{policy}");
        }
        self.commit(PreparedConfig { config, plan, ports });
        Ok(())
    }

    /// The configuration file is not read again: an edit of that waits for the operator's signal.
    pub fn reload_changed_files(&mut self) {
        if self.has_lost_helper {
            return;
        }
        let changed = self.watch.scan(&self.privileged);
        // A new plan logs the expiry, and drops the sessions with backends, which are not verified again.
        let has_expired = self.trust_deadline.take_if(|deadline| *deadline < SystemTime::now()).is_some();
        let has_new_certificate = self.planner.acme().take_news();
        let is_retry = changed.is_none() && !has_expired && !has_new_certificate;
        if is_retry && !self.reload_status.take_retry(Instant::now()) {
            return;
        }
        let disk = Recorder::for_reload(&self.privileged, &self.pipes);
        disk.prefetch(&self.watch);
        let planned = self.planner.plan(&self.config, &disk, PlanReason::FileChanged);
        let watch = disk.take_watch();
        if is_retry && !planned.as_ref().is_ok_and(|plan| self.reload_status.is_improvement(plan.bad_files.len())) {
            return;
        }
        let result = planned.map(|plan| {
            self.watch = watch;
            self.commit(PreparedConfig { config: self.config.clone(), plan, ports: self.ports.clone() });
        });
        let cause = match changed {
            Some(path) => format!("{} changed", path.display()),
            None if has_expired => "a CA or a CRL has expired".into(),
            None if has_new_certificate => "there is a new certificate by ACME".into(),
            None => "they can be loaded now".into(),
        };
        self.reload_status.report_files(result, &cause);
    }

    pub fn commit(&mut self, PreparedConfig { config, plan, ports }: PreparedConfig) {
        let limits = plan.limits;
        for warning in
            plan.warnings.iter().chain(&plan.review.faults).chain(&plan.review.warnings).chain(&plan.limits_warning)
        {
            self.reload_status.warn(warning);
        }
        self.limits = limits;
        self.trust_deadline = plan.review.trust_deadline;
        CONNECTIONS_LIMIT.gauge(&[]).set(limits.connections as f64);
        HANDSHAKES_LIMIT.gauge(&[]).set((limits.handshakes_per_shard * self.shards.len()) as f64);
        self.reload_status.set_bad_files(plan.bad_files.len());

        let now = unix_seconds(SystemTime::now());
        self.rotator.use_file(plan.ticket_keys);
        self.planner.store.keys.store(self.rotator.keys(&config.sessions, now).into());
        self.planner.store.caches.tend(config.sessions.cache_size, now);
        self.planner.commit(plan.targets, &plan.groups);
        self.stapler.watch(config.ocsp, plan.certificates.clone());
        if plan.has_new_groups {
            self.monitor.update(&plan.groups, &self.planner.registry);
        }
        self.status.in_force.store(Arc::new(InForce {
            certificates: plan.certificates,
            crls: plan.review.crls,
            acme: plan.acme.as_ref().map(|_| self.planner.acme().clone()),
            pools: RoutePool::list(&config, &plan.groups),
            layout: Layout::new(
                &config,
                ports.listeners.iter().map(|port| port.bound().unwrap_or(port.address)),
                &self.shared.kernel,
            ),
        }));

        ports.tune(&config);
        let mut frontends = plan.frontends;
        for (frontend, port) in frontends.iter_mut().zip(&ports.listeners) {
            // The kernel has chosen the port of a listener on port 0.
            Arc::make_mut(&mut frontend.settings).listener = port.bound().unwrap_or(port.address);
        }
        let frontends: Vec<_> = frontends.into_iter().map(Arc::new).collect();
        self.config = config;
        self.ports = ports;
        self.listen(&frontends);
        // A CA may validate at once, so orders begin only after the shards can answer.
        self.planner.acme().watch(plan.acme);
        self.serve_admin();
    }

    /// Returns once the shards accept from `self.ports` and from nothing else.
    pub fn listen(&self, frontends: &[Arc<Frontend>]) {
        let (acknowledge, acknowledged) = mpsc::channel();
        for (index, shard) in self.shards.iter().enumerate() {
            let specs = self.ports.listeners.iter().zip(frontends).flat_map(|(port, frontend)| {
                port.sockets_of_shard(index, self.shards.len()).map(|(socket, is_shared)| ListenerSpec {
                    socket,
                    is_shared,
                    frontend: frontend.clone(),
                })
            });
            shard.tell(Command::Listen(specs.collect(), acknowledge.clone()));
        }
        drop(acknowledge);
        let _ = acknowledged.recv_timeout(Duration::from_secs(30));
    }

    fn serve_admin(&mut self) {
        let socket = self.ports.admin.as_ref().map(|port| &port.sockets[0]);
        if socket.map(Arc::as_ptr) != self.admin.as_ref().map(|admin| Arc::as_ptr(&admin.socket)) {
            let started = socket.map(|socket| Admin::start(socket.clone(), self.status.clone())).transpose();
            self.admin =
                started.inspect_err(|error| log::error!("cannot serve the admin address: {error}")).unwrap_or(None);
            if let Some(address) = self.ports.admin.as_ref().and_then(|port| port.bound()) {
                log::info!("metrics are at http://{address}/metrics");
            }
        }
    }

    /// Reports the death of the privileged helper. Clients are still served, so `/readyz` does not fail.
    pub fn check_helper(&mut self) {
        let Some(is_alive) = self.privileged.is_helper_alive() else { return };
        HELPER_UP.gauge(&[]).set(u8::from(is_alive));
        if !is_alive && !self.has_lost_helper {
            self.has_lost_helper = true;
            log::error!(
                "the privileged helper has died, so certificates are not renewed and reloads and upgrades fail: \
                 restart Ringbolt"
            );
        }
    }

    /// Does the work that is due every second.
    pub fn tick(&mut self) {
        self.check_helper();
        let now = unix_seconds(SystemTime::now());
        let store = &self.planner.store;
        if self.rotator.is_due(&store.keys.load(), &self.config.sessions, now) {
            store.keys.store(self.rotator.keys(&self.config.sessions, now).into());
        }
        store.caches.tend(self.config.sessions.cache_size, now);
        self.logs.follow_rotation(&self.privileged);
        crate::telemetry::registry::upkeep();
    }
}

/// Restores the settings that only a new process can change, and returns the names of those that differed.
fn restore_fixed_settings(old: &Config, new: &mut Config) -> Vec<&'static str> {
    let mut fixed = Vec::new();
    macro_rules! keep {
        ($($key:ident),*) => {$(
            if std::mem::replace(&mut new.$key, old.$key.clone()) != old.$key {
                fixed.push(stringify!($key));
            }
        )*};
    }
    keep!(shards, pidfile, user, group, chroot, daemon);
    let by_address: HashMap<_, _> = old.listeners.iter().map(|listener| (listener.address, listener)).collect();
    let changes_family = |listener: &Listener| {
        let earlier = by_address.get(&listener.address);
        listener.address.is_ipv6()
            && earlier.is_some_and(|earlier| old.is_ipv6_only(earlier) != new.is_ipv6_only(listener))
    };
    if new.listeners.iter().any(changes_family) {
        fixed.push("whether an IPv6 listener takes IPv4 too (restart only)");
    }
    fixed
}
