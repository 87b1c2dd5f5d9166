# `quick` on Pong.
extends: quick
games: pong
