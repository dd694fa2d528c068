//! `ringbolt check`.

use std::fmt::Write;
use std::time::SystemTime;

use anyhow::Result;

use crate::control;

pub fn run(args: &super::serve::Args) -> Result<()> {
    let checked = control::check(args)?;
    checked.warnings.iter().for_each(|warning| eprintln!("ringbolt: warning: {warning}"));
    let mut text = String::new();
    for certificate in &checked.certificates {
        let (expiry, names) = (
            humantime::format_rfc3339_seconds(certificate.not_after.max(SystemTime::UNIX_EPOCH)),
            certificate.names.join(" "),
        );
        let left = certificate.not_after.duration_since(SystemTime::now());
        let left = left.map_or("expired".into(), |left| format!("{} days left", left.as_secs() / 86_400));
        writeln!(
            text,
            "{}: {}, until {expiry} ({left}), for {}",
            certificate.origin.display(),
            certificate.key_kind,
            names.escape_debug()
        )?;
    }
    super::print(&(text + "The configuration is good.\n"))
}
