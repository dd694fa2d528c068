//! `ringbolt check` loads all that `serve` would, and lists the certificates. It binds nothing, so it can run beside a
//! server.

use std::fmt::Write;
use std::time::SystemTime;

use anyhow::{Result, ensure};

use crate::supervisor;

pub fn run(args: &super::serve::Args) -> Result<()> {
    ensure!(args.names_anything(), "there is nothing to check: name a file with --config, or give the flags of serve");
    let checked = supervisor::check(args)?;
    for warning in &checked.warnings {
        eprintln!("ringbolt: warning: {warning}");
    }
    let mut text = String::new();
    for certificate in &checked.certificates {
        writeln!(
            text,
            "{}: {}, {}, for {}",
            certificate.origin.display(),
            certificate.key_kind,
            until(certificate.not_after),
            certificate.names.join(" ").escape_debug()
        )?;
    }
    for crl in &checked.crls {
        writeln!(text, "{}: CRL of {}, {}", crl.file.display(), crl.expiry.issuer, until(crl.expiry.time))?;
    }
    super::output::print(&text)?;
    ensure!(checked.faults.is_empty(), "{}", checked.faults.join("\n"));
    super::output::print("The configuration is good.\n")
}

fn until(expiry: SystemTime) -> String {
    let left = match expiry.duration_since(SystemTime::now()).map(|left| left.as_secs() / 3600) {
        Ok(hours @ ..48) => format!("{hours} hours left"),
        Ok(hours) => format!("{} days left", hours / 24),
        Err(_) => "expired".into(),
    };
    format!("until {} ({left})", humantime::format_rfc3339_seconds(expiry.max(SystemTime::UNIX_EPOCH)))
}
