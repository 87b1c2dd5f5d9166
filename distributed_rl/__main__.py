import sys

from distributed_rl.cli.main import main

sys.exit(main())
