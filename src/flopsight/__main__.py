import sys

from flopsight.cli.main import main

sys.exit(main())
