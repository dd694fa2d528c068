//! `ringbolt doctor` prints whether this host can run Ringbolt, and how to fix what it lacks. It reads no
//! configuration.

use std::fmt::Write;

use anyhow::{Result, ensure};

use crate::admin::doctor;
use crate::admin::doctor::Verdict;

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
    } else {
        for finding in &findings {
            let status = match finding.status {
                Verdict::Ok => "ok",
                Verdict::Warn => "warn",
                Verdict::Fail => "FAIL",
            };
            writeln!(text, "{status:<5}{:<32}{}", finding.check, finding.found)?;
            if let Some(fix) = &finding.fix {
                writeln!(text, "{:<37}fix: {fix}", "")?;
            }
        }
    }
    super::output::print(&text)?;
    ensure!(can_serve, "Ringbolt cannot serve on this host");
    Ok(())
}
