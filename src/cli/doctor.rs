//! `ringbolt doctor`.

use std::fmt::Write;

use anyhow::{Result, ensure};

use crate::control::doctor::{self, Verdict};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let findings = doctor::examine();
    let can_serve = findings.iter().all(|finding| finding.status != Verdict::Fail);
    let mut text = String::new();
    if args.json {
        writeln!(text, "{:#}", serde_json::json!({ "can_serve": can_serve, "findings": findings }))?;
    }
    for finding in findings.iter().filter(|_| !args.json) {
        writeln!(text, "{:<5}{:<32}{}", ["ok", "warn", "FAIL"][finding.status as usize], finding.check, finding.found)?;
        finding.fix.iter().try_for_each(|fix| writeln!(text, "{:<37}fix: {fix}", ""))?;
    }
    super::print(&text)?;
    ensure!(can_serve, "Ringbolt cannot serve on this host");
    Ok(())
}
