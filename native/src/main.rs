//! A worker process. Control starts it with its seat and descriptors as arguments, and ends it.

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let numbers: Result<Vec<u16>, _> = arguments.iter().map(|each| each.parse()).collect();
    if arguments == ["--version"] {
        println!("stickylb-native {}", stickylb_native::RELEASE);
        return ExitCode::SUCCESS;
    }
    let Ok(&[seat, stream, side, counters]) = numbers.as_deref() else {
        eprintln!("This is stickylb's native engine, which `stickylb run` starts by itself.");
        return ExitCode::from(2);
    };
    let Err(error) = stickylb_native::worker::run(seat.into(), [stream, side, counters]);
    eprintln!("stickylb-native cannot go on: {error}");
    ExitCode::FAILURE
}
