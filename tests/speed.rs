//! `ringbolt speed` compares user space with kernel TLS on real servers.

use std::process::Command;

use serde_json::Value;

/// Returns the comparison, once its figures for user space have been checked.
fn compare() -> Value {
    let mut speed = Command::new(env!("CARGO_BIN_EXE_ringbolt"));
    let output = speed.args(["speed", "--json", "--duration", "50ms"]).output().unwrap();
    let comparison = serde_json::from_slice::<Value>(&output.stdout).unwrap()["kernel_tls"].take();
    for (index, workload) in ["file", "relay"].into_iter().enumerate() {
        let row = &comparison["workloads"][index];
        assert_eq!(row["workload"], workload, "{comparison}");
        assert!(row["user_space_bytes_per_cpu_second"].as_f64() > Some(0.0), "{comparison}");
    }
    comparison
}

#[test]
fn a_missing_figure_has_its_reason() {
    let comparison = compare();
    assert_eq!(comparison["lack"].is_string(), comparison["workloads"][0]["kernel_bytes_per_cpu_second"].is_null());
}

#[test]
#[ignore = "needs kernel TLS"]
fn kernel_tls_is_measured_beside_user_space() {
    let comparison = compare();
    println!("{comparison}");
    for row in comparison["workloads"].as_array().unwrap() {
        assert!(row["kernel_bytes_per_cpu_second"].as_f64() > Some(0.0), "{comparison}");
    }
}
