import sys

from hybrid3d.cli import main

sys.exit(main())
