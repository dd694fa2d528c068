//! Loads all that a configuration names. A plan that fails leaves the configuration in force.

mod acme;
mod addresses;
pub mod auth_bypass;
mod builder;
mod credentials;
mod guard_bypass;
mod resources;
pub mod review;
mod secrets;
mod sites;
#[cfg(test)]
mod tests;
mod views;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use arc_swap::ArcSwap;
use rustix::process::{Resource, getrlimit};

use self::builder::PlanBuilder;
pub use self::builder::PlannedTargets;
pub use self::credentials::PlanReason;
use self::credentials::{BadFiles, CredentialCache, Loader};
use self::review::Review;
use super::limits;
use crate::admission::Limits;
use crate::config::{Config, Sessions};
use crate::pki::acme::{Challenges, Manager, Settings as AcmeSettings};
use crate::pki::certs::Certificate;
use crate::routing::frontend::Frontend;
use crate::sys::disk::Disk;
use crate::tls::cache::Caches;
use crate::tls::resumption::SessionStore;
use crate::tls::tickets::Rotator;
use crate::tls::tickets::file::FileKeys;
use crate::upstream::registry::{BackendGroup, BackendRegistry};

/// Builds plans, and keeps what outlives a reload: sessions, backend health and loaded credentials.
pub struct Planner {
    pub store: Arc<SessionStore>,
    pub registry: Arc<BackendRegistry>,
    shards: usize,
    credentials: CredentialCache,
    /// The number of site ids that have been given out.
    sites: u64,
    in_force: PlannedTargets,
}

/// Everything that a configuration needs in order to serve, loaded but not yet in force.
pub struct Plan {
    /// There is one for each listener, in the order of the configuration.
    pub frontends: Vec<Frontend>,
    pub limits: Limits,
    /// This is set if there are too few descriptors for the configured limits.
    pub limits_warning: Option<String>,
    pub groups: Vec<Arc<BackendGroup>>,
    /// Whether `groups` differs from the plan in force.
    pub has_new_groups: bool,
    pub targets: PlannedTargets,
    pub certificates: Vec<Arc<Certificate>>,
    pub ticket_keys: Option<FileKeys>,
    pub acme: Option<Arc<AcmeSettings>>,
    pub bad_files: BadFiles,
    pub warnings: Vec<String>,
    pub review: Review,
}

impl Plan {
    /// Fails if a certificate that the old process serves no longer loads, since a site must not vanish in an upgrade.
    pub fn must_still_serve(&self, files: &[String], config: &Config) -> Result<()> {
        let served: HashSet<&Path> = self.certificates.iter().map(|certificate| &*certificate.origin).collect();
        let sources: HashSet<&Path> = config.cert_sources().map(|source| source.cert.as_path()).collect();
        for file in files.iter().map(Path::new).filter(|file| !served.contains(file)) {
            let problem = match file.ancestors().find_map(|path| self.bad_files.get(path)) {
                Some(problem) => problem.clone(),
                None if file.is_file() && file.ancestors().any(|path| sources.contains(path)) => {
                    format!("{}: it no longer holds a certificate to serve", file.display())
                }
                None => continue,
            };
            bail!("{problem}; it is being served as it last was, so repair or remove it first");
        }
        Ok(())
    }
}

impl Planner {
    pub fn new(shards: usize) -> Self {
        let keys = ArcSwap::from_pointee(Rotator::default().keys(&Sessions::default(), 0));
        let store = Arc::new(SessionStore { keys, caches: Caches::new(shards) });
        Self {
            store,
            registry: Arc::default(),
            shards,
            credentials: CredentialCache::default(),
            sites: 0,
            in_force: PlannedTargets::default(),
        }
    }

    pub fn acme(&self) -> &Arc<Manager> {
        &self.credentials.acme
    }

    /// While this is off, plans have a placeholder for each ACME name.
    pub fn allow_acme_storage(&mut self, is_allowed: bool) {
        self.credentials.may_read_acme = is_allowed;
    }

    pub fn plan(&mut self, config: &Config, disk: &dyn Disk, reason: PlanReason) -> Result<Plan> {
        addresses::check(config)?;
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let (limits, limits_warning) = limits::derive(config, self.shards, descriptors);
        let loader = Loader::new(&mut self.credentials, config, disk, reason);
        let reusable = Some(&self.in_force).filter(|_| reason == PlanReason::FileChanged);
        let site_base = reusable.map_or(self.sites, |targets| targets.site_base);
        let mut builder = PlanBuilder {
            config,
            limits,
            store: &self.store,
            loader,
            groups: Vec::new(),
            new_groups: Vec::new(),
            reusable,
            targets: PlannedTargets { groups: HashMap::new(), site_base },
            sites: site_base,
            shared: Default::default(),
            secrets: Arc::default(),
        };
        let mut frontends: Vec<_> =
            config.listeners.iter().map(|listener| builder.frontend(listener)).collect::<Result<_>>()?;
        let PlanBuilder { mut loader, groups, new_groups, targets, sites, secrets, .. } = builder;
        self.sites = self.sites.max(sites);
        let ticket_keys =
            config.sessions.ticket_key_file.as_deref().map(|path| loader.ticket_keys(path)).transpose()?;
        let acme = loader.acme_settings(config)?;
        for frontend in &mut frontends {
            frontend.challenges = acme.clone().map(Challenges);
        }
        let mut review = Review::of(config, &mut loader, SystemTime::now())?;
        for (listener, frontend) in config.listeners.iter().zip(&frontends) {
            review.faults.extend(review::misplaced_routes(listener, &frontend.routes));
            review.warnings.extend(review::names_without_http3(listener, frontend));
        }
        if reason == PlanReason::Check {
            review.faults.extend(acme::missing_dns_command(config));
        }
        if let Some(bypass) = guard_bypass::find(config, &frontends) {
            // A renewed certificate may bring a name that opens one, and must still be served.
            ensure!(reason == PlanReason::FileChanged, "{bypass}");
            review.faults.push(bypass);
        }
        let (certificates, bad_files, mut warnings) = loader.finish();
        warnings.extend(auth_bypass::find_auth_bypass(config));
        secrets.get_or_init(|| secrets::collect(config, &certificates, disk));
        if reason != PlanReason::FileChanged {
            warnings.extend(self.registry.resolve(&groups));
        }
        for group in &new_groups {
            self.registry.fill(group)?;
        }
        let has_new_groups = reason != PlanReason::FileChanged || !new_groups.is_empty();
        Ok(Plan {
            frontends,
            limits,
            limits_warning,
            groups,
            has_new_groups,
            targets,
            certificates,
            ticket_keys,
            acme,
            bad_files,
            warnings,
            review,
        })
    }

    /// Records the plan that is now in force, and forgets what it does not use.
    pub fn commit(&mut self, targets: PlannedTargets, groups: &[Arc<BackendGroup>]) {
        self.in_force = targets;
        self.credentials.sweep();
        self.registry.sweep(groups);
    }
}
