# One network on 52 Atari games, with 5 more held out.
# Those are the five of Lee et al. (2022). `drl eval RUN --games=held_out` and `drl transfer RUN`
# use them.
games: [
  amidar, assault, asterix, asteroids, atlantis, bank_heist, battle_zone, beam_rider, berzerk,
  bowling, boxing, breakout, centipede, chopper_command, crazy_climber, defender, demon_attack,
  double_dunk, enduro, fishing_derby, freeway, frostbite, gopher, gravitar, hero, ice_hockey,
  jamesbond, kangaroo, krull, kung_fu_master, montezuma_revenge, name_this_game, phoenix, pitfall,
  private_eye, qbert, riverraid, road_runner, robotank, seaquest, skiing, solaris, surround, tennis,
  time_pilot, tutankham, up_n_down, venture, video_pinball, wizard_of_wor, yars_revenge, zaxxon
]
held_out: [alien, ms_pacman, pong, space_invaders, star_gunner]
total_steps: 200_000_000
exploration:
  anneal_steps: 4_000_000
replay:
  min_steps: 100_000
eval:
  period_steps: 10_000_000
  episodes: 3
