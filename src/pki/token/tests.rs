//! Sessions can be taken away only from inside the process that holds them, so this is no black-box test.

use std::process::Command;
use std::{env, fs};

use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::mechanism::Mechanism;
use cryptoki::object::Attribute;
use cryptoki::session::UserType;
use cryptoki::types::AuthPin;

const MODULE: &str = "/usr/lib/softhsm/libsofthsm2.so";
const IN_CHILD: &str = "RINGBOLT_TEST_HAS_SCRATCH_TOKEN";

#[test]
#[ignore = "needs softhsm2"]
fn a_lost_session_is_reopened() {
    if env::var_os(IN_CHILD).is_none() {
        return run_again_with_a_scratch_token();
    }
    let load_module = || Pkcs11::new(MODULE).unwrap();
    create_key(&load_module());
    let uri = format!("pkcs11:token=edge?module-path={MODULE}&pin-value=1234");
    let opened = super::open(&uri, None, b"probe").unwrap();
    let signer = opened.signer.choose_scheme(&[opened.scheme]).unwrap();

    let slot = load_module().get_slots_with_initialized_token().unwrap()[0];
    load_module().open_ro_session(slot).unwrap().logout().unwrap();
    signer.sign(b"after a logout").unwrap();
    load_module().finalize().unwrap();
    signer.sign(b"after the module has forgotten everything").unwrap();
    assert_eq!(super::open(&uri, None, b"probe").unwrap().token_id, opened.token_id);
}

/// SoftHSM finds its folder through the environment, which a test may not change while other tests run.
fn run_again_with_a_scratch_token() {
    let folder = tempfile::tempdir().unwrap();
    let settings = folder.path().join("softhsm2.conf");
    fs::write(&settings, format!("directories.tokendir = {}\n", folder.path().display())).unwrap();
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--ignored", "a_lost_session_is_reopened"]).env(IN_CHILD, "1").env("SOFTHSM2_CONF", settings);
    let output = child.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
}

fn create_key(module: &Pkcs11) {
    module.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK)).unwrap();
    let slot = module.get_slots_with_token().unwrap()[0];
    let pin = AuthPin::from("1234");
    module.init_token(slot, &pin, "edge").unwrap();
    let session = module.open_rw_session(slot).unwrap();
    session.login(UserType::So, Some(&pin)).unwrap();
    session.init_pin(&pin).unwrap();
    session.logout().unwrap();
    session.login(UserType::User, Some(&pin)).unwrap();
    let p256 = Attribute::EcParams(b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07".to_vec());
    let private = [Attribute::Token(true), Attribute::Private(true), Attribute::Sign(true)];
    session.generate_key_pair(&Mechanism::EccKeyPairGen, &[p256], &private).unwrap();
}
