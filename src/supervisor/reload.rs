//! Reloads the configuration, or the files that it names. All that can fail comes before the commit.

use std::collections::HashMap;
use std::time::{Instant, SystemTime};

use anyhow::Result;

use super::ktls_policy;
use super::logs::Logs;
use super::plan::PlanReason;
use super::running::{PreparedConfig, RunningServer};
use crate::config::watch::Recorder;
use crate::config::{Config, Listener, Loaded, Source};
use crate::privsep::{Notice, Request};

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
        let listening = self.listening.for_config(&config, self.shards.len(), &self.privileged)?;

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
        self.commit(PreparedConfig { config, plan, listening });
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
            self.commit(PreparedConfig { config: self.config.clone(), plan, listening: self.listening.clone() });
        });
        let cause = match changed {
            Some(path) => format!("{} changed", path.display()),
            None if has_expired => "a CA or a CRL has expired".into(),
            None if has_new_certificate => "there is a new certificate by ACME".into(),
            None => "they can be loaded now".into(),
        };
        self.reload_status.report_files(result, &cause);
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
