//! What the other tests rely on: their ports, and the guest that has kernel TLS.

mod support;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use socket2::{Domain, Socket, Type};
use support::{Folder, free_port, with_enough_time};

#[test]
fn a_free_port_stays_reserved_before_and_after_its_use() {
    let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
    for _ in 0..2 {
        assert!(Socket::new(Domain::IPV4, Type::STREAM, None).unwrap().bind(&address.into()).is_err());
        assert!(TcpStream::connect(address).is_err());
        TcpListener::bind(address).unwrap();
    }
}

/// Each boot of this stand-in for QEMU takes the next word of `$OUTCOMES`.
const FAKE_QEMU: &str = r#"#!/bin/bash
echo >>boots
case $(cut -d' ' -f"$(wc -l <boots)" <<<"$OUTCOMES ") in
  hangs) exec sleep 600 ;;
  crashes) touch job/started ;;
  works) touch job/started; echo 7 >job/status ;;
esac
"#;

/// Returns the exit status of `scripts/with-ktls`, and the number of boots.
fn run_guest(boots: &str, boot_timeout: u64) -> (Option<i32>, usize) {
    let folder = Folder::new();
    let qemu = folder.write("qemu-system-x86_64", FAKE_QEMU);
    std::fs::set_permissions(qemu, PermissionsExt::from_mode(0o755)).unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/with-ktls");
    let mut bash = Command::new("bash");
    bash.args(["-c", "source \"$1\"; work=$PWD image=$PWD PATH=$PWD:$PATH; run true", "test", script]);
    bash.current_dir(folder.path("")).env("OUTCOMES", boots).env("KTLS_VM_BOOT_TIMEOUT", boot_timeout.to_string());
    (bash.output().unwrap().status.code(), folder.read("boots").lines().count())
}

#[test]
fn the_guest_is_booted_again_only_until_its_command_has_started() {
    with_enough_time(|factor| assert_eq!(run_guest("hangs dies works", factor), (Some(7), 3)));
    assert_eq!(run_guest("dies dies dies works", 600), (Some(125), 3));
    assert_eq!(run_guest("crashes works", 600), (Some(125), 1));
}
