"""Runs the revisions on the connection that the store hands over, inside its transaction."""

from alembic import context

if hasattr(context, "config"):  # it has none when this module is merely imported
    context.configure(
        connection=context.config.attributes["connection"],
        version_table=context.config.attributes["version_table"],
        transactional_ddl=True,
    )
    with context.begin_transaction():
        context.run_migrations()
