//! Runs the process around the shards: start, signals, reload, upgrade and drain.
//!
//! Configurations are loaded on the control thread, and the shards are sent the immutable result.

mod control;
mod ktls_policy;
mod limits;
mod listeners;
mod logs;
mod old_quic;
mod plan;
mod reload;
mod reload_status;
mod running;
mod server;
mod start;
pub mod upgrade;
mod upgrade_channel;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;

pub use self::plan::auth_bypass::find_auth_bypass;
use self::plan::review;
use crate::config::{KtlsMode, Loaded, LogLevel, Source};
use crate::pki::certs::Certificate;
use crate::pki::trust::CrlStatus;
use crate::sys::disk::LocalDisk;
use crate::transport::ktls::KtlsSupport;

/// Returns once the server has drained. `on_ready` is given the listeners' addresses, ports filled in.
pub fn serve(source: &dyn Source, on_ready: &dyn Fn(&[SocketAddr]) -> Result<()>) -> Result<()> {
    let served = start::start(source, on_ready).and_then(|server| server.run(source));
    crate::telemetry::access::flush();
    log::logger().flush();
    served
}

/// What `ringbolt check` reports about a configuration that loads.
pub struct CheckReport {
    /// What cannot work, though `serve` would start and serve the rest.
    pub faults: Vec<String>,
    pub crls: Vec<CrlStatus>,
    pub warnings: Vec<String>,
    pub certificates: Vec<Arc<Certificate>>,
}

/// Loads all that `serve` would, and binds nothing.
pub fn check(source: &dyn Source) -> Result<CheckReport> {
    crate::telemetry::log::init();
    crate::telemetry::log::set_level(LogLevel::Warn);
    let disk = crate::config::watch::Recorder::new(&LocalDisk, crate::config::watch::Pipes::default());
    let Loaded { config, mut warnings, mut faults } = source.load(&disk)?;
    crate::privsep::identity::Identity::look_up(&config)?;
    logs::check(&config.log)?;
    let plan = plan::Planner::new(1).plan(&config, &disk, plan::PlanReason::Check)?;
    warnings.extend(plan.warnings);
    warnings.extend(plan.review.warnings);
    faults.extend(plan.review.faults);
    faults.extend(review::out_of_date(&plan.certificates, SystemTime::now()));
    // These are only warnings, since a configuration is often checked on another host, or before its first start.
    if config.ktls.mode == KtlsMode::Always {
        let refusal = ktls_policy::describe(&config.ktls, &KtlsSupport::probe()).err();
        warnings.extend(refusal.map(|refusal| format!("it would not start on this host: {refusal}")));
    }
    if let Some(root) = config.chroot.as_ref().filter(|_| config.acme.is_some())
        && !["etc/resolv.conf", "etc/hosts"].iter().any(|file| root.join(file).exists())
    {
        warnings.push(format!(
            "ACME cannot look up the CA's name in the chroot: copy /etc/resolv.conf to {}/etc",
            root.display()
        ));
    }
    if let Some(pidfile) =
        config.pidfile.filter(|path| path.parent().is_some_and(|folder| !Path::new(".").join(folder).exists()))
    {
        warnings.push(format!("the folder of the pidfile {} does not exist yet", pidfile.display()));
    }
    Ok(CheckReport { faults, crls: plan.review.crls, warnings, certificates: plan.certificates })
}
