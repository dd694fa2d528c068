//! scripts/tune-host, on a made-up machine: two NUMA nodes, each of two cores with two threads.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use tempfile::TempDir;

const BACKLOG: &str = "proc/sys/net/core/somaxconn";
const PORTS: &str = "proc/sys/net/ipv4/ip_local_port_range";
const MODULES: &str = "proc/sys/net/ipv4/tcp_available_ulp";
const UNDO: &str = "run/ringbolt-tune-host.undo";

#[test]
fn printing_changes_nothing() {
    let machine = Machine::new();
    let (status, output) = machine.tune(&[]);
    assert_eq!(status, 0, "{output}");
    for expected in ["net.core.somaxconn", "nf_conntrack_max", "module tls", "LimitNOFILE", "irqbalance", "--apply"] {
        assert!(output.contains(expected), "{expected} is not in {output}");
    }
    assert!(!output.contains("file-max") && !output.contains("buckets"), "{output}");
    assert!(machine.tune(&["--sysctl"]).1.contains("\nnet.ipv4.ip_local_port_range = 10240 65535\n"));
    assert_eq!([BACKLOG, MODULES, UNDO].map(|path| machine.read(path)), ["4096", "mptcp", ""]);
}

#[test]
fn undo_restores_what_the_first_apply_found() {
    let machine = Machine::new();
    assert_eq!(machine.tune(&["--apply"]).0, 0);
    assert_eq!([BACKLOG, PORTS, MODULES].map(|path| machine.read(path)), ["65535", "10240 65535", "mptcp tls"]);
    assert!(machine.tune(&[]).1.contains("Nothing needs changing"));

    machine.write(BACKLOG, "5000");
    assert_eq!(machine.tune(&["--apply"]).0, 0);
    assert_eq!(machine.tune(&["--undo"]).0, 0);
    assert_eq!([BACKLOG, PORTS, MODULES, UNDO].map(|path| machine.read(path)), ["4096", "32768 60999", "mptcp", ""]);
    assert_eq!(machine.affinity(41), "0-7");
    assert_eq!(machine.tune(&["--undo"]), (0, "Nothing to undo.\n".into()));
}

#[test]
fn queues_go_to_whole_cores_of_the_cards_node_first() {
    let machine = Machine::new();
    assert_eq!(machine.tune(&["--apply", "--interface", "eth0"]).0, 0);
    assert_eq!([40, 41, 42, 43, 44, 51].map(|irq| machine.affinity(irq)), ["0-7", "4", "6", "5", "4", "0-7"]);
    assert_eq!(machine.tune(&["--apply"]).0, 0);
    assert_eq!([50, 51, 52].map(|irq| machine.affinity(irq)), ["0-7", "2", "2"]);
}

#[test]
fn a_refused_change_fails_the_run_but_not_the_other_changes() {
    let machine = Machine::new();
    machine.write("sbin/modprobe", "#!/bin/sh\nexit 1");
    let (status, output) = machine.tune(&["--apply"]);
    assert!(status == 1 && output.contains("could not set module tls"), "{output}");
    assert_eq!(machine.affinity(41), "4");
    assert_eq!(machine.tune(&["--undo"]).0, 0);
}

#[test]
fn mistakes_change_nothing() {
    let machine = Machine::new();
    assert_eq!(machine.tune(&["--apply", "--undo"]).0, 2);
    assert_eq!(machine.tune(&["--apply", "--interface", "eth9"]).0, 1);
    fs::remove_dir(machine.0.path().join("run")).unwrap();
    assert!(machine.tune(&["--apply"]).1.contains("nothing was changed"));
    assert_eq!(machine.read(BACKLOG), "4096");
}

struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        let root = machine.0.path();
        let modprobe = format!(
            "#!/bin/sh\nif [ \"$1\" = -r ]; then echo mptcp; else echo mptcp \"$1\"; fi >'{}'",
            root.join(MODULES).display()
        );
        for (path, text) in [
            (BACKLOG, "4096"),
            (PORTS, "32768\t60999"),
            (MODULES, "mptcp"),
            ("proc/sys/fs/file-max", "18446744073709551615"),
            ("proc/sys/net/netfilter/nf_conntrack_max", "65536"),
            ("proc/self/limits", "Max open files  1024  4096  files"),
            ("proc/700/comm", "irqbalance"),
            ("sbin/modprobe", &modprobe),
            ("sys/devices/system/cpu/online", "0-6"),
            ("sys/devices/pci/a/local_cpulist", "4-7"),
            ("sys/devices/pci/b/virtio1/vendor", "0x1af4"),
        ] {
            machine.write(path, text);
        }
        fs::set_permissions(root.join("sbin/modprobe"), PermissionsExt::from_mode(0o755)).unwrap();
        fs::create_dir(root.join("run")).unwrap();
        for cpu in 0..7 {
            let siblings = format!("{}-{}", cpu & !1, cpu | 1);
            machine.write(&format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"), &siblings);
        }
        for (card, device) in [("eth0", "a"), ("eth1", "b/virtio1")] {
            let folder = root.join("sys/class/net").join(card);
            fs::create_dir_all(&folder).unwrap();
            symlink(root.join("sys/devices/pci").join(device), folder.join("device")).unwrap();
        }
        let eth0 = ["eth0", "eth0-TxRx-0", "eth0-TxRx-1", "eth0-TxRx-2", "eth0-TxRx-3"].into_iter().zip(40..);
        let eth1 = ["virtio1-config", "virtio1-input.1", "virtio1-output.1"].into_iter().zip(50..);
        let mut interrupts = String::new();
        for (name, irq) in eth0.chain(eth1) {
            interrupts += &format!(" {irq}:  17  0  PCI-MSI 5-edge  {name}\n");
            machine.write(&format!("sys/devices/pci/{}/msi_irqs/{irq}", if irq < 50 { "a" } else { "b" }), "msix");
            machine.write(&format!("proc/irq/{irq}/smp_affinity_list"), "0-7");
        }
        machine.write("proc/interrupts", &interrupts);
        machine
    }

    /// The exit status, and all that was printed.
    fn tune(&self, arguments: &[&str]) -> (i32, String) {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/tune-host"));
        let output = script.arg("--root").arg(self.0.path()).args(arguments).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    fn affinity(&self, irq: u32) -> String {
        self.read(&format!("proc/irq/{irq}/smp_affinity_list"))
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.path().join(path)).unwrap_or_default().trim().to_owned()
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
}
