"""HTTP/1 connections to clients and to backends, and the rewriting of heads between them."""
