//! Holds the configuration in force, and commits a prepared one to the shards. A commit cannot fail.

use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use super::listeners::ListeningSockets;
use super::logs::Logs;
use super::plan::{Plan, Planner};
use super::reload_status::ReloadStatus;
use crate::admin::http::Admin;
use crate::admin::scrape::{InForce, RoutePool, Status};
use crate::admin::snapshot::Layout;
use crate::admission::Limits;
use crate::config::Config;
use crate::config::watch::{Pipes, Watch};
use crate::pki::ocsp::Stapler;
use crate::privsep::PrivilegedClient;
use crate::routing::frontend::Frontend;
use crate::service::context::ProcessContext;
use crate::shard::{Command, ListenerSpec, Shard};
use crate::sys::clock::unix_seconds;
use crate::telemetry::catalog::*;
use crate::telemetry::registry::registry;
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
    pub listening: ListeningSockets,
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
    pub listening: ListeningSockets,
}

impl RunningServer {
    pub fn commit(&mut self, PreparedConfig { config, plan, listening }: PreparedConfig) {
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
        self.planner.store.caches.resize_and_expire(config.sessions.cache_size, now);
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
                listening.listeners.iter().map(|set| set.bound().unwrap_or(set.address)),
                &self.shared.kernel,
            ),
        }));

        listening.tune(&config);
        let mut frontends = plan.frontends;
        for (frontend, set) in frontends.iter_mut().zip(&listening.listeners) {
            // The kernel has chosen the port of a listener on port 0.
            Arc::make_mut(&mut frontend.settings).listener = set.bound().unwrap_or(set.address);
        }
        let frontends: Vec<_> = frontends.into_iter().map(Arc::new).collect();
        let routes = frontends.iter().map(|frontend| {
            (frontend.settings.listener, frontend.services.iter().map(|service| service.label.clone()))
        });
        registry().set_routes(routes.collect());
        self.config = config;
        self.listening = listening;
        self.listen(&frontends);
        // A CA may validate at once, so orders begin only after the shards can answer.
        self.planner.acme().watch(plan.acme);
        self.serve_admin();
    }

    /// Returns once the shards accept from `self.listening` and from nothing else.
    pub fn listen(&self, frontends: &[Arc<Frontend>]) {
        let (acknowledge, acknowledged) = mpsc::channel();
        for (index, shard) in self.shards.iter().enumerate() {
            let specs = self.listening.listeners.iter().zip(frontends).flat_map(|(set, frontend)| {
                set.sockets_of_shard(index, self.shards.len()).map(|(socket, is_shared)| ListenerSpec {
                    socket,
                    is_shared,
                    frontend: frontend.clone(),
                })
            });
            let quic = self.listening.quic.iter().zip(frontends);
            let quic = quic.filter_map(|(set, it)| Some(set.as_ref()?.quic_spec(index, self.shards.len(), it.clone())));
            shard.tell(Command::Listen(specs.collect(), quic.collect(), acknowledge.clone()));
        }
        drop(acknowledge);
        let _ = acknowledged.recv_timeout(Duration::from_secs(30));
    }

    fn serve_admin(&mut self) {
        let socket = self.listening.admin.as_ref().map(|set| &set.sockets[0]);
        if socket.map(Arc::as_ptr) != self.admin.as_ref().map(|admin| Arc::as_ptr(&admin.socket)) {
            let started = socket.map(|socket| Admin::start(socket.clone(), self.status.clone())).transpose();
            self.admin =
                started.inspect_err(|error| log::error!("cannot serve the admin address: {error}")).unwrap_or(None);
            if let Some(address) = self.listening.admin.as_ref().and_then(|set| set.bound()) {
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
        self.shared.old_quic.running();
        let now = unix_seconds(SystemTime::now());
        let store = &self.planner.store;
        if self.rotator.is_due(&store.keys.load(), &self.config.sessions, now) {
            store.keys.store(self.rotator.keys(&self.config.sessions, now).into());
        }
        store.caches.resize_and_expire(self.config.sessions.cache_size, now);
        self.logs.follow_rotation(&self.privileged);
    }
}
