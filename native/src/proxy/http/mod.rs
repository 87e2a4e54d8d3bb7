//! HTTP/1 connections to clients and to backends, and the heads that cross in either version.

pub mod backend;
pub mod client;
pub mod forwarding;
mod locations;
pub mod orphan;
pub mod own_responses;
pub mod rewriting;
