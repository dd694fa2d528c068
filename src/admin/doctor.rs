//! Examines what this host can do, and gives the command that fixes each lack. It changes nothing on the host.

use std::io;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use crate::config::Aead;
use crate::config::Version;
use crate::runtime::ring;
use crate::sys::ethtool::{self, Feature};
use crate::tls::record;
use crate::transport::ktls::KtlsSupport;

#[derive(Serialize)]
pub struct Finding {
    pub check: String,
    pub status: Verdict,
    pub found: String,
    pub fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warn,
    /// The finding means that Ringbolt cannot serve on this host.
    Fail,
}

fn finding(check: &str, is_good: bool, found: impl ToString, fix: &str) -> Finding {
    let status = if is_good { Verdict::Ok } else { Verdict::Warn };
    Finding { check: check.into(), status, found: found.to_string(), fix: (!is_good).then(|| fix.into()) }
}

pub fn examine() -> Vec<Finding> {
    let kernel = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
    let mut findings = vec![match ring::probe() {
        Ok(()) => finding("io_uring", true, kernel, ""),
        Err(error) => Finding { status: Verdict::Fail, ..finding("io_uring", false, kernel, &io_uring_hint(&error)) },
    }];
    findings.extend(kernel_tls());
    findings.push(nic_offload(&interfaces()));
    findings.extend(limits());
    findings.extend(sysctls());
    findings.push(finding("cpus", true, std::thread::available_parallelism().map_or(1, usize::from), ""));
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let has = |flag: &&str| cpu.split_whitespace().any(|word| word == *flag);
    let features: Vec<&str> =
        ["aes", "pclmulqdq", "pmull", "vaes", "avx2", "avx512f", "sha_ni", "sha2"].into_iter().filter(has).collect();
    let fix = "give the machine a CPU with AES instructions (QEMU: -cpu host), or put ChaCha20 first in ciphers";
    findings.push(finding("cpu_features", features.contains(&"aes"), features.join(" "), fix));
    findings.push(finding("aes_gcm", true, if record::uses_ring() { "from ring" } else { "from AWS-LC" }, ""));
    findings
}

pub fn io_uring_hint(error: &io::Error) -> String {
    let mend = match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) if sysctl("kernel.io_uring_disabled").is_some_and(|value| value[0] != 0) => {
            "run `sysctl -w kernel.io_uring_disabled=0`"
        }
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
            "a seccomp filter blocks it, or the kernel lacks it; under Docker add `--security-opt seccomp=deploy/seccomp.json`"
        }
        Some(libc::ENOMEM) => "raise the limit on locked memory: `ulimit -l 8192`, or LimitMEMLOCK=8M",
        Some(libc::EMFILE) => "raise the descriptor limit: `ulimit -n 1048576`, or LimitNOFILE=1048576",
        _ => "Ringbolt needs Linux 6.1 or later",
    };
    format!("io_uring cannot be used: {error}; {mend}")
}

fn kernel_tls() -> Vec<Finding> {
    let kernel = KtlsSupport::probe();
    if let Some(lack) = &kernel.lack {
        return vec![finding("ktls", false, lack, "modprobe tls && echo tls > /etc/modules-load.d/tls.conf")];
    }
    let mut findings = vec![finding("ktls", true, "available", "")];
    for aead in Aead::ALL {
        let versions: Vec<_> = Version::ALL
            .into_iter()
            .filter(|&version| kernel.ciphers.contains(&(version, aead)))
            .map(Version::name)
            .collect();
        let fix = if aead == Aead::ChaCha20Poly1305 { "modprobe chacha20poly1305" } else { "modprobe gcm" };
        let found = if versions.is_empty() { "missing".into() } else { versions.join(" ") };
        findings.push(finding(
            &format!("ktls_{}", aead.name().to_lowercase().replace('-', "_")),
            versions.len() == 2,
            found,
            fix,
        ));
    }
    let found = if kernel.rekey { "available" } else { "missing, so ktls = \"auto\" keeps TLS 1.3 in user space" };
    findings.push(finding("ktls_rekey", kernel.rekey, found, "install Linux 6.14 or later"));
    findings
}

fn interfaces() -> Vec<(String, Vec<Feature>)> {
    let entries = std::fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names.into_iter().filter_map(|name| ethtool::features(&name).ok().map(|features| (name, features))).collect()
}

/// Most NICs cannot encrypt, so only an offload that is there and switched off gets a warning.
fn nic_offload(interfaces: &[(String, Vec<Feature>)]) -> Finding {
    let mut found = Vec::new();
    let mut fixes = Vec::new();
    for (interface, features) in interfaces {
        let is_tls = |feature: &&Feature| ["tls-hw-tx-offload", "tls-hw-rx-offload"].contains(&&*feature.name);
        for Feature { name, is_changeable, is_active } in features.iter().filter(is_tls) {
            if *is_active {
                found.push(format!("{interface} {name} on"));
            } else if *is_changeable {
                found.push(format!("{interface} {name} off"));
                fixes.push(format!("ethtool -K {interface} {name} on"));
            }
        }
    }
    let found = match (interfaces, &found[..]) {
        ([], _) => "unknown, since no interface can be examined".into(),
        (_, []) => "no interface has it".into(),
        _ => found.join(", "),
    };
    finding("nic_tls_offload", fixes.is_empty(), found, &fixes.join("; "))
}

fn limits() -> [Finding; 2] {
    let limit = |check, resource, least: u64, fix| {
        let hard = getrlimit(resource).maximum;
        finding(
            check,
            hard.is_none_or(|hard| hard >= least),
            hard.map_or("unlimited".into(), |hard| hard.to_string()),
            fix,
        )
    };
    [
        limit(
            "descriptors",
            Resource::Nofile,
            100_000,
            "ulimit -Hn 1048576, as root; or LimitNOFILE=1048576 in the unit",
        ),
        limit("locked_memory", Resource::Memlock, 8 << 20, "ulimit -Hl 8192, as root; or LimitMEMLOCK=8M in the unit"),
    ]
}

fn sysctls() -> impl Iterator<Item = Finding> {
    type IsGood = fn(&[u64]) -> bool;
    let wanted: [(&str, IsGood, &str); 7] = [
        ("net.core.somaxconn", |value| value[0] >= 4096, "65535"),
        ("net.ipv4.tcp_max_syn_backlog", |value| value[0] >= 4096, "65535"),
        ("net.ipv4.ip_local_port_range", |value| value[value.len() - 1] - value[0] >= 40_000, "'10240 65535'"),
        ("net.netfilter.nf_conntrack_max", |value| value[0] >= 262_144, "1048576"),
        // These two bound the buffers of the UDP sockets for HTTP/3.
        ("net.core.rmem_max", |value| value[0] >= 4 << 20, "4194304"),
        ("net.core.wmem_max", |value| value[0] >= 4 << 20, "4194304"),
        // This setting moves queued clients to a sibling socket when one is closed.
        ("net.ipv4.tcp_migrate_req", |value| value[0] == 1, "1"),
    ];
    wanted.into_iter().filter_map(|(name, is_good, better)| {
        let value = sysctl(name)?;
        let found: Vec<String> = value.iter().map(u64::to_string).collect();
        Some(finding(name, is_good(&value), found.join(" "), &format!("sysctl -w {name}={better}")))
    })
}

/// The result is never empty.
fn sysctl(name: &str) -> Option<Vec<u64>> {
    let text = std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?;
    text.split_whitespace()
        .map(|word| word.parse().ok())
        .collect::<Option<Vec<u64>>>()
        .filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_offload_that_is_switched_off_needs_a_fix() {
        let examine = |is_changeable, is_active| {
            nic_offload(&[(
                "eth0".into(),
                vec![Feature { name: "tls-hw-tx-offload".into(), is_changeable, is_active }],
            )])
        };
        assert_eq!(examine(true, false).fix.unwrap(), "ethtool -K eth0 tls-hw-tx-offload on");
        assert_eq!(examine(true, true).found, "eth0 tls-hw-tx-offload on");
        assert!(examine(true, true).fix.is_none() && examine(false, false).fix.is_none());
    }
}
