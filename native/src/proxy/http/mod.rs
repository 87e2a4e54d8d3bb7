//! HTTP/1 connections to clients and to backends, and the rewriting of heads for either version of
//! HTTP.

pub mod backend;
pub mod client;
pub mod forwarding;
mod locations;
pub mod orphan;
pub mod own_responses;
pub mod rewriting;
